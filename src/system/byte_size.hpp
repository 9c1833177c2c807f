#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace ferry::detail {

inline constexpr std::size_t kib = std::size_t{1} << 10U;
inline constexpr std::size_t mib = std::size_t{1} << 20U;
inline constexpr std::size_t gib = std::size_t{1} << 30U;

/// Reads "128M", "128MiB", "128 mb" or "1.5g". M and MiB are 2^20; MB is 10^6.
///
/// @throws invalid_argument, naming `what`, unless the text is a size of at least one byte.
[[nodiscard]] std::size_t parse_byte_size(std::string_view text, std::string_view what);

/// As "128 MiB" or "1.5 GiB".
[[nodiscard]] std::string format_byte_size(std::size_t bytes);

template <class Integer>
[[nodiscard]] constexpr Integer divide_up(Integer value, Integer step) noexcept {
  return value / step + (value % step == 0 ? 0 : 1);
}

template <class Integer>
[[nodiscard]] constexpr Integer round_up(Integer value, Integer step) noexcept {
  return divide_up(value, step) * step;
}

}  // namespace ferry::detail
