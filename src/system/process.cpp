#include "system/process.hpp"

#include <pthread.h>

#include <atomic>
#include <cstdlib>

namespace ferry::detail {
namespace {

std::atomic<bool> forked = false;
std::atomic<bool> exiting = false;

}  // namespace

void watch_process() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  static_cast<void>(std::atexit([] { exiting = true; }));
}

bool in_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

bool past_cleanup() noexcept {
  return in_forked_child() || exiting.load(std::memory_order_relaxed);
}

}  // namespace ferry::detail
