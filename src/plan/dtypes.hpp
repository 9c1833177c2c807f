#pragma once

#include <ferry/dtype.hpp>

#include <span>
#include <string_view>

namespace ferry::detail {

struct dtype_info {
  dtype type;
  std::string_view name;
  int bytes;
  /// What `.npy` and safetensors call it; empty if they lack it.
  std::string_view npy;
  std::string_view safetensors;
  /// DLPack's type code.
  int dlpack;
  /// The values packed in one element.
  int lanes = 1;
};

/// In the order of `dtype`.
[[nodiscard]] std::span<const dtype_info> all_dtypes() noexcept;

/// @throws invalid_argument for a value that names no type.
[[nodiscard]] const dtype_info& info_of_dtype(dtype type);

}  // namespace ferry::detail
