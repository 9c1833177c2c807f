#pragma once

#include "plan/shape.hpp"

#include <ferry/detail/operand.hpp>

#include <span>
#include <string>

namespace ferry::detail {

/// Where no real memory lies. Layouts of bytes that have no address count from here.
[[nodiscard]] inline std::byte* unreal_address() noexcept {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(std::uintptr_t{1} << 61U);
}

/// As "(3, 4)".
[[nodiscard]] std::string format_extents(std::span<const std::ptrdiff_t> extents);

/// The bytes in the elements of `memory`, which errors call `name`.
///
/// @throws invalid_argument for a negative extent, an overflow, or a null pointer with a size.
std::ptrdiff_t checked_bytes(const layout& memory, const char* name);

/// The loops over `memory`, with its strides on both sides. It must be checked and not empty.
[[nodiscard]] shape shape_of(const layout& memory);

/// The loops over two layouts with the same extents, in row-major order.
[[nodiscard]] shape shape_of(const layout& src, const layout& dst);

}  // namespace ferry::detail
