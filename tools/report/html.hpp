#pragma once

#include "results/figures.hpp"

#include <string>
#include <string_view>

namespace ferry::tools {

/// Text that stays text, in an element or a quoted attribute.
[[nodiscard]] std::string escaped(std::string_view text);

/// The first row is the header. Columns after the first `text_columns` hold figures.
[[nodiscard]] std::string html_table(const text_table& rows, std::size_t text_columns);

}  // namespace ferry::tools
