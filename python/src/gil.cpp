#include "gil.hpp"

#include "system/progress_hook.hpp"

#include <cxxabi.h>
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

/// Runs `call`, which may take the GIL, and must own nothing that needs it.
///
/// Before 3.14, a daemon thread that wants the GIL after Python has ended is made to exit, which
/// aborts the process if it is in C++ code. It sleeps instead, as it does in later versions.
template <class Call>
void or_sleep_at_exit(Call&& call) {
  try {
    call();
  } catch (const abi::__forced_unwind&) {
    for (;;) {
      pause();
    }
  }
}

}  // namespace

void without_gil(const std::function<void()>& work) {
  thread_local const bool is_main_thread = syscall(SYS_gettid) == getpid();
  std::optional<detail::progress_hook> signals;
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
  or_sleep_at_exit([thread] { PyEval_RestoreThread(thread); });
  if (failure) {
    std::rethrow_exception(failure);
  }
}

void with_gil(const std::function<void()>& work) {
  // It is false from the start of finalisation on.
  if (Py_IsInitialized() == 0) {
    return;
  }
  or_sleep_at_exit([&] {
    const PyGILState_STATE before = PyGILState_Ensure();
    work();
    PyGILState_Release(before);
  });
}

void report_progress(nb::handle function, std::size_t done, std::size_t total) {
  std::exception_ptr failure;
  with_gil([&] {
    PyObject* result = PyObject_CallFunction(function.ptr(), "nn", static_cast<Py_ssize_t>(done),
                                             static_cast<Py_ssize_t>(total));
    if (result == nullptr) {
      failure = std::make_exception_ptr(nb::python_error());
    }
    Py_XDECREF(result);
  });
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace ferry::python
