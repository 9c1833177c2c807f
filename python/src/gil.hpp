#pragma once

#include <functional>

namespace ferry::python {

/// Runs `work` without the GIL. On the main thread, Ctrl-C stops it at its next checkpoint.
void without_gil(const std::function<void()>& work);

}  // namespace ferry::python
