#pragma once

#include <ferry/detail/config.hpp>

#include <complex>
#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
// NOLINTEND(bugprone-reserved-identifier)

namespace ferry {

/// An element type that is known only at run time, as in a file. Names follow NumPy and PyTorch.
enum class dtype {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  /// Two values packed in a byte.
  float4_e2m1fn_x2,
  /// Four values packed in three bytes.
  float6_e2m3fn_x4,
  float6_e3m2fn_x4,
};

[[nodiscard]] FERRY_API std::string_view name_of(dtype type);

/// The bytes in one element.
[[nodiscard]] FERRY_API std::size_t size_of(dtype type);

namespace detail {

template <class T>
constexpr dtype find_dtype() {
  if constexpr (std::same_as<T, bool>) {
    return dtype::boolean;
  } else if constexpr (std::integral<T> && sizeof(T) <= 8) {
    constexpr int doublings =
        (sizeof(T) > 1 ? 1 : 0) + (sizeof(T) > 2 ? 1 : 0) + (sizeof(T) > 4 ? 1 : 0);
    return static_cast<dtype>(static_cast<int>(std::is_signed_v<T> ? dtype::int8 : dtype::uint8) +
                              doublings);
  } else if constexpr (std::same_as<T, std::byte>) {
    return dtype::uint8;
  } else if constexpr (std::same_as<T, float> || std::same_as<T, double>) {
    return std::same_as<T, float> ? dtype::float32 : dtype::float64;
  } else if constexpr (std::same_as<T, std::complex<float>> ||
                       std::same_as<T, std::complex<double>>) {
    return std::same_as<T, std::complex<float>> ? dtype::complex64 : dtype::complex128;
  } else if constexpr (std::same_as<T, __half> || std::same_as<T, __nv_bfloat16>) {
    return std::same_as<T, __half> ? dtype::float16 : dtype::bfloat16;
  } else {
    static_assert(std::same_as<T, __nv_fp8_e4m3> || std::same_as<T, __nv_fp8_e5m2>,
                  "files hold numbers; view other types as bytes");
    return std::same_as<T, __nv_fp8_e4m3> ? dtype::float8_e4m3fn : dtype::float8_e5m2;
  }
}

}  // namespace detail

template <class T>
inline constexpr dtype dtype_of = detail::find_dtype<std::remove_cv_t<T>>();

}  // namespace ferry
