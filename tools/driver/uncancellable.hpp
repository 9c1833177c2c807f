#pragma once

#include <pthread.h>

namespace ferry::tools {

/// Defers `pthread_cancel` while it lives. Cancellation unwinds the stack, which would terminate
/// the program on reaching one of ferry's `noexcept` functions.
class uncancellable {
 public:
  uncancellable() noexcept { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  uncancellable(const uncancellable&) = delete;
  uncancellable& operator=(const uncancellable&) = delete;
  ~uncancellable() { pthread_setcancelstate(before_, &before_); }

 private:
  int before_ = PTHREAD_CANCEL_ENABLE;
};

}  // namespace ferry::tools
