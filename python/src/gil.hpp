#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <functional>

namespace ferry::python {

/// Runs `work` without the GIL. On the main thread, Ctrl-C stops it when it next polls its progress
/// hooks.
void without_gil(const std::function<void()>& work);

/// Runs `work` with the GIL, from any thread. Once Python is ending, it does nothing.
void with_gil(const std::function<void()>& work);

/// Calls `function(done, total)` from within such work.
void report_progress(nanobind::handle function, std::size_t done, std::size_t total);

}  // namespace ferry::python
