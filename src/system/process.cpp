#include "system/process.hpp"

#include "system/backoff.hpp"

#include <ferry/error.hpp>

#include <pthread.h>

#include <atomic>
#include <cstdlib>

namespace ferry::detail {
namespace {

std::atomic<bool> forked = false;
std::atomic<unsigned> forks = 0;
std::atomic<bool> exiting = false;
std::atomic<unsigned> exit_delays = 0;
thread_local bool exits_here = false;

void begin_exit() {
  constexpr std::chrono::seconds longest_delay{1};
  exits_here = true;
  // A delay writes its count and then reads this, so one of the threads sees the other.
  exiting = true;
  for (backoff wait; exit_delays != 0 && !forked && wait.waited() < longest_delay;) {
    wait.pause();
  }
}

}  // namespace

void watch_process() {
  pthread_atfork([] { ++forks; }, nullptr, [] { forked = true; });
  static_cast<void>(std::atexit(begin_exit));
}

bool in_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

void require_not_forked() {
  if (in_forked_child()) {
    throw error(
        "ferry: this process was forked after ferry started, and CUDA does not survive a fork; "
        "start the child with exec or spawn, or fork first");
  }
}

unsigned fork_count() noexcept { return forks; }

bool cuda_unavailable() noexcept {
  return in_forked_child() || exiting.load(std::memory_order_relaxed);
}

exit_delay::exit_delay() {
  ++exit_delays;
  if (exiting && !exits_here) {
    --exit_delays;
    throw cuda_error(cudaErrorCudartUnloading,
                     "ferry: the program is exiting; join threads that use ferry before it does");
  }
}

exit_delay::~exit_delay() { --exit_delays; }

}  // namespace ferry::detail
