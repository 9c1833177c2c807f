#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace ferry::detail {

/// A product of m by k and k by n matrices, and which of them must pass through device buffers.
struct streamed_product {
  std::ptrdiff_t m;
  std::ptrdiff_t n;
  std::ptrdiff_t k;
  std::ptrdiff_t element_bytes;
  bool streams_a;
  bool streams_b;
  bool streams_c;
};

/// A tile of C stays on the GPU while panels of A and B, `depth` deep, pass through it.
struct matmul_tiles {
  std::ptrdiff_t rows;
  std::ptrdiff_t columns;
  std::ptrdiff_t depth;

  /// The tiles that hide the most copying, given any amount of memory.
  [[nodiscard]] static matmul_tiles ideal(const streamed_product& product);

  /// Tiles for a kernel that is faster than the link: one operand is uploaded whole, and the other
  /// and C pass in strips of at least `smallest_bytes`, so that both directions are busy at once.
  /// Nothing if the product's shape would not gain from that.
  [[nodiscard]] static std::optional<matmul_tiles> strips(const streamed_product& product,
                                                          std::ptrdiff_t smallest_bytes);

  /// Halves them until they fit in `allowed` bytes, or until they are as small as they get.
  [[nodiscard]] matmul_tiles shrunk_to(std::ptrdiff_t allowed,
                                       const streamed_product& product) const;

  // Two buffers of a kind let a copy overlap the compute; one is enough where the whole matrix
  // is a single tile or panel.
  [[nodiscard]] std::size_t tile_buffers(const streamed_product& product) const;
  [[nodiscard]] std::size_t a_buffers(const streamed_product& product) const;
  [[nodiscard]] std::size_t b_buffers(const streamed_product& product) const;
  [[nodiscard]] std::ptrdiff_t device_bytes(const streamed_product& product) const;

  /// The depth of each panel of a tile. The first tile starts with shallow ones, so that the GPU
  /// starts soon. The last panel is the deepest, since its compute hides the tile's download.
  [[nodiscard]] std::vector<std::ptrdiff_t> panels(const streamed_product& product,
                                                   bool first_tile) const;
};

}  // namespace ferry::detail
