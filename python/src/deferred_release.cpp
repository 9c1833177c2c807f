#include "deferred_release.hpp"

#include "gil.hpp"
#include "system/process.hpp"

#include <atomic>

namespace ferry::python {
namespace {

// The GIL guards these two. They are never destroyed, since arrays may outlive the module.
nb::handle capture_probe;
auto* const deferred = new std::vector<std::unique_ptr<array_memory>>();

std::atomic<bool> any_deferred = false;

/// Needs the GIL. An error counts as a capture, since CUDA reports some captures that way.
bool capturing() {
  const nb::error_scope exception_in_flight;
  const nb::object answer = nb::steal(PyObject_CallNoArgs(capture_probe.ptr()));
  PyErr_Clear();
  return !answer.is(nb::bool_(false));
}

}  // namespace

void set_capture_probe(nb::object probe) { capture_probe = probe.release(); }

void release_or_defer(array_memory* memory) noexcept {
  std::unique_ptr<array_memory> released(memory);
  if (!memory->bytes.release_marks_all_work() || detail::cuda_unavailable()) {
    return;
  }
  with_gil([&] {
    if (capture_probe.is_valid() && capturing()) {
      deferred->push_back(std::move(released));
      any_deferred = true;
    }
  });
  if (released != nullptr) {
    release_deferred();
  }
}

void release_deferred() noexcept {
  if (!any_deferred) {
    return;
  }
  std::vector<std::unique_ptr<array_memory>> released;
  with_gil([&] {
    if (!capturing()) {
      released.swap(*deferred);
      any_deferred = false;
    }
  });
}

}  // namespace ferry::python
