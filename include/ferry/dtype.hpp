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
  /// `bool`, in one byte.
  boolean,
  /// A signed integer of 8 bits.
  int8,
  /// A signed integer of 16 bits.
  int16,
  /// A signed integer of 32 bits.
  int32,
  /// A signed integer of 64 bits.
  int64,
  /// An unsigned integer of 8 bits, or `std::byte`.
  uint8,
  /// An unsigned integer of 16 bits.
  uint16,
  /// An unsigned integer of 32 bits.
  uint32,
  /// An unsigned integer of 64 bits.
  uint64,
  /// IEEE half precision: `__half`.
  float16,
  /// The upper 16 bits of a `float`: `__nv_bfloat16`.
  bfloat16,
  /// IEEE single precision: `float`.
  float32,
  /// IEEE double precision: `double`.
  float64,
  /// `std::complex<float>`.
  complex64,
  /// `std::complex<double>`. The safetensors format lacks it.
  complex128,
  /// 4 exponent bits and 3 mantissa bits, with no infinity: `__nv_fp8_e4m3`.
  float8_e4m3fn,
  /// 4 exponent bits and 3 mantissa bits, with no infinity and no negative zero.
  float8_e4m3fnuz,
  /// 5 exponent bits and 2 mantissa bits: `__nv_fp8_e5m2`.
  float8_e5m2,
  /// 5 exponent bits and 2 mantissa bits, with no infinity and no negative zero.
  float8_e5m2fnuz,
  /// An unsigned power of two, which the microscaling formats use as a scale.
  float8_e8m0fnu,
  /// Two 4-bit floats, packed in one byte.
  float4_e2m1fn_x2,
  /// Four 6-bit floats with 2 exponent bits each, packed in three bytes.
  float6_e2m3fn_x4,
  /// Four 6-bit floats with 3 exponent bits each, packed in three bytes.
  float6_e3m2fn_x4,
};

/// The name that NumPy and PyTorch use for `type`, such as "float32" or "bool".
[[nodiscard]] FERRY_API std::string_view name_of(dtype type);

/// The number of bytes in one element. For a packed type, an element is the whole group of values.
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

/// The `dtype` of the C++ type `T`. It does not compile for a type that has none, such as a struct.
template <class T>
inline constexpr dtype dtype_of = detail::find_dtype<std::remove_cv_t<T>>();

}  // namespace ferry
