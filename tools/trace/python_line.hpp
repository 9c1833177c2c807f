#pragma once

#include <string>

namespace ferry::tools {

/// The line of the program's own Python that this thread is running, if it can be read. One thread
/// at a time may ask.
[[nodiscard]] std::string python_line();

}  // namespace ferry::tools
