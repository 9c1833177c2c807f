#include "system/thread.hpp"

#include <pthread.h>

#include <csignal>
#include <thread>

namespace ferry::detail {
namespace {

/// A new thread inherits the mask, and signals sent to the process are the program's to handle.
class signals_blocked {
 public:
  signals_blocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
      sigdelset(&blocked, fault);
    }
    pthread_sigmask(SIG_SETMASK, &blocked, &before_);
  }
  signals_blocked(const signals_blocked&) = delete;
  signals_blocked& operator=(const signals_blocked&) = delete;
  ~signals_blocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

bool start_thread(const char* name, const cpu_list& cpus,
                  const std::function<void()>& body) noexcept {
  try {
    const signals_blocked blocked;
    std::thread([name, cpus, body] {
      pthread_setname_np(pthread_self(), name);
      bind_this_thread(cpus);
      body();
    }).detach();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace ferry::detail
