#include "bench/plain_io.hpp"

#include "system/byte_size.hpp"
#include "system/descriptor.hpp"
#include "system/pages.hpp"

#include <ferry/error.hpp>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <system_error>
#include <vector>

namespace ferry::tools {
namespace {

using detail::descriptor;

[[noreturn]] void fail(const std::filesystem::path& path) {
  const std::error_code cause(errno, std::generic_category());
  throw file_error(cause, fmt::format("ferry bench: '{}': {}", path.string(), cause.message()));
}

template <class Call>
void in_shares(const plain_io& way, const std::filesystem::path& path, int flags,
               std::span<std::byte> memory, Call call) {
  const std::size_t share = detail::round_up(
      detail::divide_up(memory.size(), static_cast<std::size_t>(way.threads)), way.block_bytes);
  std::vector<std::future<void>> running;
  for (std::size_t first = 0; first < memory.size(); first += share) {
    running.push_back(std::async(std::launch::async, [&, first] {
      const descriptor file(::open(path.c_str(), flags | (way.direct ? O_DIRECT : 0), 0600));
      const std::size_t end = std::min(first + share, memory.size());
      for (std::size_t at = first; at < end; at += way.block_bytes) {
        if (call(file.get(), &memory[at], std::min(way.block_bytes, end - at),
                 static_cast<off_t>(at)) < 0) {
          fail(path);
        }
      }
    }));
  }
  std::ranges::for_each(running, &std::future<void>::get);
}

}  // namespace

std::string plain_io::name() const {
  return fmt::format("{} {}x{}", direct ? "direct" : "buffered", threads,
                     detail::format_byte_size(block_bytes));
}

void plain_io::read(const std::filesystem::path& path, std::span<std::byte> memory) const {
  in_shares(*this, path, O_RDONLY, memory, pread);
}

void plain_io::write(const std::filesystem::path& path, std::span<std::byte> memory) const {
  const descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT, 0600));
  static_cast<void>(fallocate(file.get(), 0, 0, std::ssize(memory)));
  in_shares(*this, path, O_WRONLY, memory, pwrite);
  if (fsync(file.get()) != 0) {
    fail(path);
  }
}

bool allows_direct_io(const std::filesystem::path& path) {
  return static_cast<bool>(descriptor(::open(path.c_str(), O_RDONLY | O_DIRECT)));
}

bool evict(const std::filesystem::path& path) {
  const descriptor file(::open(path.c_str(), O_RDONLY));
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  const std::size_t bytes = std::filesystem::file_size(path);
  void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.get(), 0);
  if (mapped == MAP_FAILED) {
    fail(path);
  }
  std::vector<unsigned char> cached(detail::divide_up(bytes, detail::page_bytes()), 1);
  mincore(mapped, bytes, cached.data());
  munmap(mapped, bytes);
  return std::ranges::count(cached, 1) * 100 <= std::ssize(cached);
}

}  // namespace ferry::tools
