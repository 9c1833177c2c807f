#include "gil.hpp"

#include "system/checkpoint.hpp"

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <exception>
#include <optional>

namespace ferry::python {
namespace {

namespace nb = nanobind;

void check_signals() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) {
    throw nb::python_error();
  }
}

/// Before 3.14, a daemon thread that wants the GIL after Python has ended is made to exit, which
/// aborts the process if it is in C++ code. It sleeps instead, as it does in later versions.
void take_gil_back(PyThreadState* thread) {
  try {
    PyEval_RestoreThread(thread);
  } catch (const abi::__forced_unwind&) {
    for (;;) {
      pause();
    }
  }
}

}  // namespace

void without_gil(const std::function<void()>& work) {
  thread_local const bool is_main_thread = syscall(SYS_gettid) == getpid();
  std::optional<detail::checkpoint> signals;
  if (is_main_thread) {
    signals.emplace(check_signals);
  }
  std::exception_ptr failure;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  take_gil_back(thread);
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace ferry::python
