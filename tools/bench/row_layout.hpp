#pragma once

#include "bench/baseline.hpp"
#include "bench/copy_cases.hpp"
#include "bench/data.hpp"

#include <ferry/copy.hpp>

#include <cstring>

namespace ferry::tools {

/// Rows of bytes, with a pitch on each side.
struct row_layout {
  std::size_t count;
  std::size_t width;
  std::size_t src_pitch;
  std::size_t dst_pitch;

  [[nodiscard]] std::size_t bytes() const { return count * width; }

  [[nodiscard]] copy_pattern pattern() const {
    return {count * src_pitch, count * dst_pitch,
            [rows = *this](const std::byte* src, const std::byte* dst) {
              return holds_for_all(
                  rows.count,
                  [&](std::size_t at) {
                    return std::memcmp(src + at * rows.src_pitch, dst + at * rows.dst_pitch,
                                       rows.width) == 0;
                  },
                  rows.width);
            }};
  }

  [[nodiscard]] bench_case by_cuda(endpoints ends) const {
    const auto number = [](std::size_t value) { return static_cast<std::ptrdiff_t>(value); };
    detail::loop_nest form{.run = number(width)};
    form.push({number(count), number(src_pitch), number(dst_pitch)});
    return copy_case("cudaMemcpy2D", ends, pattern(), [form](const std::byte* src, std::byte* dst) {
      baseline::memcpy_2d({src, dst, form.bytes(), &form});
    });
  }

  /// Makes the case for `ferry::copy`. With several `slices`, the rows form a 3D array.
  [[nodiscard]] bench_case by_ferry(endpoints ends, std::size_t slices = 1) const {
    return copy_case("ferry", ends, pattern(),
                     [rows = *this, slices](std::byte* src, std::byte* dst) {
                       const std::size_t height = rows.count / slices;
                       const auto side = [&](std::byte* data, std::size_t pitch) {
                         return view<std::byte, 3>(data, {slices, height, rows.width},
                                                   {height * pitch, pitch, 1});
                       };
                       copy(side(src, rows.src_pitch), side(dst, rows.dst_pitch));
                     });
  }
};

}  // namespace ferry::tools
