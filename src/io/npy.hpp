#pragma once

#include "io/contents.hpp"

namespace ferry::detail {

inline constexpr std::string_view npy_magic = "\x93NUMPY";

[[nodiscard]] file_contents read_npy(const std::shared_ptr<const input_file>& source);

/// All that comes before the data of a row-major array.
///
/// @throws invalid_argument for a type that the format lacks.
[[nodiscard]] std::string npy_header(const tensor_info& info);

}  // namespace ferry::detail
