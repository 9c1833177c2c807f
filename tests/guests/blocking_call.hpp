#pragma once

#include "guests/driver_calls.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <ctime>
#include <fstream>
#include <memory>
#include <string>
#include <thread>

namespace guest {

/// Whether the kernel reports that a thread of this process is asleep.
inline bool is_asleep(pid_t thread) {
  std::string line;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), line);
  // The state follows the thread's name, which is in parentheses.
  const std::size_t name_end = line.rfind(')');
  return name_end != std::string::npos && line.compare(name_end, 3, ") S") == 0;
}

/// The time on a thread's CPU clock, or zero if the thread has ended.
inline std::chrono::nanoseconds cpu_time(clockid_t clock) {
  timespec used{};
  clock_gettime(clock, &used);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

/// Runs `call` on a new thread in the current context, and returns that thread once it is blocked
/// inside the call, or the call has returned.
///
/// A driver does not announce that a call is waiting, so this watches the thread. It counts as
/// blocked when it stays asleep, or when it has used far more CPU time than any of these calls
/// needs, because the real driver waits by spinning. A thread that is only waiting for a CPU meets
/// neither condition, so a busy machine delays the answer.
[[nodiscard]] inline std::jthread start_blocking_call(const std::function<void()>& call) {
  constexpr int polls_asleep_when_blocked = 20;
  constexpr std::chrono::milliseconds cpu_time_when_spinning{50};
  struct progress {
    pid_t thread = 0;
    clockid_t clock = 0;
    std::atomic_flag entered;
    std::atomic_flag returned;
  };
  const auto shared = std::make_shared<progress>();
  std::jthread caller = in_this_context([shared, call] {
    shared->thread = gettid();
    must(pthread_getcpuclockid(pthread_self(), &shared->clock));
    shared->entered.test_and_set();
    shared->entered.notify_one();
    call();
    shared->returned.test_and_set();
  });
  shared->entered.wait(false);
  const std::chrono::nanoseconds at_entry = cpu_time(shared->clock);
  int polls_asleep = 0;
  while (!shared->returned.test() && polls_asleep < polls_asleep_when_blocked &&
         cpu_time(shared->clock) - at_entry < cpu_time_when_spinning) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    polls_asleep = is_asleep(shared->thread) ? polls_asleep + 1 : 0;
  }
  return caller;
}

}  // namespace guest
