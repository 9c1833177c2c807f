#include "plan/conversion.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

namespace ferry::detail {
namespace {

bool is_convertible_float(dtype type) {
  return type == dtype::float16 || type == dtype::bfloat16 || type == dtype::float32 ||
         type == dtype::float64;
}

}  // namespace

bool conversion::is_possible() const noexcept {
  return from == to || (is_convertible_float(from) && is_convertible_float(to));
}

void conversion::require_possible() const {
  if (!is_possible()) {
    throw invalid_argument(
        fmt::format("ferry: cannot convert {} to {}; only float64, float32, float16 and bfloat16 "
                    "convert among themselves, so convert it before or after the copy",
                    name_of(from), name_of(to)));
  }
}

dtype type_among_several(dtype type, std::optional<dtype> float_type) {
  if (!float_type || (is_convertible_float(*float_type) && !is_convertible_float(type))) {
    return type;
  }
  conversion{type, *float_type}.require_possible();
  return *float_type;
}

}  // namespace ferry::detail
