#include "bench/temporary_path.hpp"

#include "machine/machine.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

namespace ferry::tools {
namespace {

std::array<std::atomic<const char*>, 4> live_paths{};

void replace_one(const char* wanted, const char* replacement) {
  for (std::atomic<const char*>& each : live_paths) {
    if (const char* held = wanted; each.compare_exchange_strong(held, replacement)) {
      return;
    }
  }
}

void remove_and_end(int signal) {
  for (const char* path : live_paths) {
    if (path != nullptr) {
      unlink(path);
    }
  }
  static_cast<void>(std::signal(signal, SIG_DFL));
  static_cast<void>(std::raise(signal));
}

}  // namespace

temporary_path::temporary_path(const std::filesystem::path& folder, std::string_view suffix)
    : path_(folder / fmt::format("ferry-bench-{}-{}{}", host_name(), getpid(), suffix)) {
  replace_one(nullptr, path_.c_str());
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    if (std::signal(signal, remove_and_end) == SIG_IGN) {
      static_cast<void>(std::signal(signal, SIG_IGN));
    }
  }
}

temporary_path::~temporary_path() {
  remove();
  replace_one(path_.c_str(), nullptr);
}

void temporary_path::remove() const noexcept { unlink(path_.c_str()); }

}  // namespace ferry::tools
