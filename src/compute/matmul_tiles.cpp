#include "compute/matmul_tiles.hpp"

#include "system/byte_size.hpp"

#include <algorithm>
#include <tuple>

namespace ferry::detail {
namespace {

constexpr std::ptrdiff_t smallest_side = 16;

/// Parts of equal length, so that none is a sliver, and of whole kernel tiles where they can be.
std::ptrdiff_t even_part(std::ptrdiff_t extent, std::ptrdiff_t longest) {
  const std::ptrdiff_t part = divide_up(extent, divide_up(extent, longest));
  return std::min(extent, round_up(part, part > 1024 ? 256 : smallest_side));
}

}  // namespace

matmul_tiles matmul_tiles::ideal(const streamed_product& product) {
  // The compute outlasts the upload once a tile's side passes about 5,000, on an H100 with PCIe 5.
  constexpr std::ptrdiff_t side = 16384;
  constexpr std::ptrdiff_t depth = 2048;
  // Where the other extents are small, a longer tile keeps each copy long.
  constexpr std::ptrdiff_t elements_per_copy = 8 << 20;
  const auto part = [](std::ptrdiff_t extent, std::ptrdiff_t usual, std::ptrdiff_t across) {
    return even_part(extent, std::max(usual, elements_per_copy / across));
  };
  const auto [m, n, k] = std::tie(product.m, product.n, product.k);
  return {part(m, side, std::max(n, k)), part(n, side, std::max(m, k)),
          product.streams_a || product.streams_b ? part(k, depth, std::max(m, n)) : k};
}

std::optional<matmul_tiles> matmul_tiles::strips(const streamed_product& product,
                                                 std::ptrdiff_t smallest_bytes) {
  // If the side of C that is not cut is longer, computing takes as long as uploading, and waiting
  // for a whole operand would waste the GPU's time.
  constexpr std::ptrdiff_t longest_whole_side = 12288;
  constexpr std::ptrdiff_t longest_strip = 16384;
  constexpr std::ptrdiff_t usual_count = 8;
  const auto [m, n, k] = std::tie(product.m, product.n, product.k);
  const bool cuts_a = product.streams_a && (!product.streams_b || m >= n);
  const std::ptrdiff_t cut = cuts_a ? m : n;
  const std::ptrdiff_t whole = cuts_a ? n : m;
  // With a long inner axis, C is too small beside the operands for its download to matter.
  if (!product.streams_c || !(product.streams_a || product.streams_b) ||
      whole > longest_whole_side || k > 2 * whole) {
    return std::nullopt;
  }
  const std::ptrdiff_t strip =
      even_part(cut, std::max(std::min(divide_up(cut, usual_count), longest_strip),
                              divide_up(smallest_bytes, whole * product.element_bytes)));
  if (strip == cut) {
    return std::nullopt;
  }
  return cuts_a ? matmul_tiles{strip, n, k} : matmul_tiles{m, strip, k};
}

matmul_tiles matmul_tiles::shrunk_to(std::ptrdiff_t allowed,
                                     const streamed_product& product) const {
  matmul_tiles tiles = *this;
  while (tiles.device_bytes(product) > allowed) {
    std::ptrdiff_t& wider = tiles.rows >= tiles.columns ? tiles.rows : tiles.columns;
    // Shallow panels cost little, whereas a small tile uploads its operands more often.
    const bool deep = (product.streams_a || product.streams_b) && tiles.depth > smallest_side &&
                      8 * tiles.depth > wider;
    std::ptrdiff_t& halved = deep ? tiles.depth : wider;
    if (halved <= smallest_side) {
      break;
    }
    halved = even_part(halved, divide_up<std::ptrdiff_t>(halved, 2));
  }
  return tiles;
}

std::size_t matmul_tiles::tile_buffers(const streamed_product& product) const {
  return rows < product.m || columns < product.n ? 2 : 1;
}

std::size_t matmul_tiles::a_buffers(const streamed_product& product) const {
  return rows < product.m || depth < product.k ? 2 : 1;
}

std::size_t matmul_tiles::b_buffers(const streamed_product& product) const {
  return depth < product.k || columns < product.n ? 2 : 1;
}

std::ptrdiff_t matmul_tiles::device_bytes(const streamed_product& product) const {
  const auto bytes = [&](bool streamed, std::size_t buffers, std::ptrdiff_t elements) {
    return streamed ? static_cast<std::ptrdiff_t>(buffers) * elements * product.element_bytes : 0;
  };
  return bytes(product.streams_a, a_buffers(product), rows * depth) +
         bytes(product.streams_b, b_buffers(product), depth * columns) +
         bytes(product.streams_c, tile_buffers(product), rows * columns);
}

std::vector<std::ptrdiff_t> matmul_tiles::panels(const streamed_product& product,
                                                 bool first_tile) const {
  std::vector<std::ptrdiff_t> depths;
  std::ptrdiff_t left = product.k - depth;
  for (std::ptrdiff_t next =
           first_tile ? round_up(divide_up<std::ptrdiff_t>(depth, 8), smallest_side) : depth;
       left > 0; next = round_up(next + next / 2, smallest_side)) {
    next = std::min(next, depth);
    depths.push_back(std::min(next, left));
    left -= depths.back();
  }
  depths.push_back(depth);
  return depths;
}

}  // namespace ferry::detail
