#include "trace/python_line.hpp"

#include "system/backoff.hpp"
#include "system/descriptor.hpp"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <sstream>

namespace ferry::tools {
namespace {

template <class Symbol>
Symbol* find(const char* symbol) noexcept {
  return reinterpret_cast<Symbol*>(dlsym(RTLD_DEFAULT, symbol));
}

/// `PyMethodDef`, which is part of Python's stable ABI.
struct method {
  const char* name;
  void* (*function)(void* self, void* arguments);
  int flags;
  const char* doc;
};

// These are looked up when the library loads, since a look-up under the recorder's lock could
// deadlock with a library constructor that calls CUDA. If Python has the first, it has them all.
const auto dump = find<void(int, void*)>("_Py_DumpTraceback");
const auto python_runs = find<int()>("Py_IsInitialized");
const auto python_thread = find<void*()>("PyGILState_GetThisThreadState");
const auto call_later = find<int(int (*)(void*), void*)>("Py_AddPendingCall");
const auto import_module = find<void*(const char*)>("PyImport_ImportModule");
const auto make_function = find<void*(const method*, void*, void*)>("PyCFunction_NewEx");
const auto call_method = find<void*(void*, const char*, const char*, ...)>("PyObject_CallMethod");
const auto build_value = find<void*(const char*, ...)>("Py_BuildValue");
const auto error_is = find<int(void*)>("PyErr_ExceptionMatches");
auto* const ordinary_errors = find<void*>("PyExc_Exception");
const auto clear_error = find<void()>("PyErr_Clear");

std::atomic<bool> reading = false;
std::atomic<bool> python_is_ending = false;
thread_local bool ends_python = false;

/// An `atexit` handler that stops other threads from reading their stacks, and waits for a read in
/// progress. After these handlers, Python frees the stacks of daemon threads that are still
/// running.
void* stop_reading(void* /*self*/, void* /*arguments*/) {
  python_is_ending = ends_python = true;
  // In a forked child, the reader is gone and will never finish.
  constexpr std::chrono::seconds longest_read{1};
  for (detail::backoff wait; reading && wait.waited() < longest_read;) {
    wait.pause();
  }
  return build_value("");
}

/// Python's main thread runs this, at the latest just before its exit handlers. If the first read
/// comes while those run, it is too late, and nothing guards the reads.
int add_exit_handler(void* /*unused*/) {
  constexpr int takes_no_arguments = 4;
  static constexpr method handler{"ferry_trace_stop", stop_reading, takes_no_arguments, nullptr};
  void* handlers = import_module("atexit");
  void* function = handlers == nullptr ? nullptr : make_function(&handler, nullptr, nullptr);
  if (function == nullptr || call_method(handlers, "register", "O", function) == nullptr) {
    // Errors such as KeyboardInterrupt are meant for the program, so they are passed on.
    if (error_is(*ordinary_errors) == 0) {
      return -1;
    }
    clear_error();
  }
  return 0;
}

/// Frameworks copy without the GIL, and taking it here could deadlock. The function that prints a
/// crashing thread's stack needs none, and this thread's own frames cannot change meanwhile.
detail::descriptor dump_own_stack() noexcept {
  const bool may_be_freed = (python_is_ending && !ends_python) || python_runs() == 0;
  void* thread = may_be_freed ? nullptr : python_thread();
  if (thread == nullptr) {
    return detail::descriptor(-1);
  }
  static bool has_exit_handler = false;
  has_exit_handler = has_exit_handler || call_later(add_exit_handler, nullptr) == 0;
  detail::descriptor file(memfd_create("ferry-trace", MFD_CLOEXEC));
  if (file) {
    dump(file.get(), thread);
  }
  return file;
}

/// The innermost line that is not a library's, from lines such as `  File "a.py", line 3 in main`.
std::string own_line_in(const std::string& traceback) {
  std::istringstream lines(traceback);
  std::string innermost;
  for (std::string line; std::getline(lines, line);) {
    constexpr std::string_view separator = "\", line ";
    const std::size_t open = line.find('"');
    const std::size_t close = line.rfind(separator);
    if (close == std::string::npos || open >= close) {
      continue;
    }
    const std::string place =
        line.substr(open + 1, close - open - 1) + ':' + line.substr(close + separator.size());
    if (place.find("/lib/python") == std::string::npos &&
        place.find("-packages/") == std::string::npos) {
      return place;
    }
    innermost = innermost.empty() ? place : innermost;
  }
  return innermost;
}

}  // namespace

std::string python_line() {
  if (dump == nullptr) {
    return "";
  }
  reading = true;
  const detail::descriptor file = dump_own_stack();
  reading = false;
  if (!file) {
    return "";
  }
  std::string text(16384, '\0');
  text.resize(static_cast<std::size_t>(
      std::max<ssize_t>(pread(file.get(), text.data(), text.size(), 0), 0)));
  return own_line_in(text);
}

}  // namespace ferry::tools
