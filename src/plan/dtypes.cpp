#include "plan/dtypes.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <array>

namespace ferry {
namespace detail {

std::span<const dtype_info> all_dtypes() noexcept {
  static constexpr auto table = std::to_array<dtype_info>({
      {dtype::boolean, "bool", 1, "b1", "BOOL", 6},
      {dtype::int8, "int8", 1, "i1", "I8", 0},
      {dtype::int16, "int16", 2, "i2", "I16", 0},
      {dtype::int32, "int32", 4, "i4", "I32", 0},
      {dtype::int64, "int64", 8, "i8", "I64", 0},
      {dtype::uint8, "uint8", 1, "u1", "U8", 1},
      {dtype::uint16, "uint16", 2, "u2", "U16", 1},
      {dtype::uint32, "uint32", 4, "u4", "U32", 1},
      {dtype::uint64, "uint64", 8, "u8", "U64", 1},
      {dtype::float16, "float16", 2, "f2", "F16", 2},
      {dtype::bfloat16, "bfloat16", 2, "", "BF16", 4},
      {dtype::float32, "float32", 4, "f4", "F32", 2},
      {dtype::float64, "float64", 8, "f8", "F64", 2},
      {dtype::complex64, "complex64", 8, "c8", "C64", 5},
      {dtype::complex128, "complex128", 16, "c16", "", 5},
      {dtype::float8_e4m3fn, "float8_e4m3fn", 1, "", "F8_E4M3", 10},
      {dtype::float8_e4m3fnuz, "float8_e4m3fnuz", 1, "", "F8_E4M3FNUZ", 11},
      {dtype::float8_e5m2, "float8_e5m2", 1, "", "F8_E5M2", 12},
      {dtype::float8_e5m2fnuz, "float8_e5m2fnuz", 1, "", "F8_E5M2FNUZ", 13},
      {dtype::float8_e8m0fnu, "float8_e8m0fnu", 1, "", "F8_E8M0", 14},
      {dtype::float4_e2m1fn_x2, "float4_e2m1fn_x2", 1, "", "F4", 17, 2},
      {dtype::float6_e2m3fn_x4, "float6_e2m3fn_x4", 3, "", "F6_E2M3", 15, 4},
      {dtype::float6_e3m2fn_x4, "float6_e3m2fn_x4", 3, "", "F6_E3M2", 16, 4},
  });
  return table;
}

const dtype_info& info_of_dtype(dtype type) {
  const auto index = static_cast<std::size_t>(type);
  if (index >= all_dtypes().size()) {
    throw invalid_argument(fmt::format("ferry: {} is no ferry::dtype", static_cast<int>(type)));
  }
  return all_dtypes()[index];
}

}  // namespace detail

std::string_view name_of(dtype type) { return detail::info_of_dtype(type).name; }

std::size_t size_of(dtype type) {
  return static_cast<std::size_t>(detail::info_of_dtype(type).bytes);
}

}  // namespace ferry
