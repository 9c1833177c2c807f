#include "system/atomic_file.hpp"

#include <ferry/error.hpp>

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

namespace ferry::detail {
namespace {

std::filesystem::path follow_links(std::filesystem::path path) {
  constexpr int most_links = 40;
  std::error_code ignored;
  for (int link = 0; link < most_links && std::filesystem::is_symlink(path, ignored); ++link) {
    path = path.parent_path() / std::filesystem::read_symlink(path, ignored);
  }
  return path;
}

}  // namespace

atomic_file::atomic_file(const std::filesystem::path& path) : given_(path) {
  struct stat existing{};
  const bool exists = stat(path.c_str(), &existing) == 0;
  if (path.empty() || (exists && access(path.c_str(), W_OK) != 0)) {
    fail(errno);
  }
  if (exists && !S_ISREG(existing.st_mode)) {
    descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    target_ = follow_links(path);
    temporary_ = target_.parent_path() /
                 fmt::format(".ferry-{}-{:08x}.tmp", getpid(), std::random_device()());
    descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  }
  if (descriptor_ < 0) {
    fail(errno);
  }
  if (exists && !temporary_.empty()) {
    fchmod(descriptor_, existing.st_mode & ALLPERMS);
  }
}

atomic_file::~atomic_file() {
  close(descriptor_);
  if (!temporary_.empty()) {
    unlink(temporary_.c_str());
  }
}

void atomic_file::require_writable(const std::filesystem::path& path) {
  // Opening and closing a pipe would end its reader.
  if (std::error_code ignored; !std::filesystem::is_fifo(path, ignored)) {
    const atomic_file trial(path);
  }
}

void atomic_file::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes = bytes.subspan(static_cast<std::size_t>(written));
    } else if (errno != EINTR) {
      fail(errno);
    }
  }
}

void atomic_file::commit() {
  if (temporary_.empty()) {
    return;
  }
  if (fsync(descriptor_) != 0 || rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail(errno);
  }
  temporary_.clear();
  // The new name is durable only once its folder is.
  if (const int folder = open((target_.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC);
      folder >= 0) {
    fsync(folder);
    close(folder);
  }
}

void atomic_file::fail(int code) const {
  throw error(fmt::format("ferry: cannot write '{}': {}; any earlier file is unchanged",
                          given_.string(), std::generic_category().message(code)));
}

}  // namespace ferry::detail
