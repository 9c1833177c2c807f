#pragma once

#include "codec/tile_format.hpp"
#include "plan/copy_plan.hpp"

#include <vector>

namespace ferry::detail {

/// Contiguous bytes of a compressed array's original contents.
struct array_range {
  /// Its number in `copy_plan::compressed`.
  std::size_t array;
  tile_format format;
  std::size_t begin;
  std::size_t end;
  /// Where they lie on the copy's other side, unless that needs a packer.
  std::byte* memory;
  /// Where they lie among their chunk's packed bytes.
  std::size_t packed_offset;

  [[nodiscard]] std::size_t first_tile() const noexcept { return begin / format.tile_bytes(); }
  [[nodiscard]] std::size_t end_tile() const noexcept { return format.tiles_in(end); }
};

/// As much of a step as is coded at a time.
struct coded_chunk {
  std::vector<array_range> ranges;
  /// Its part of the step's dense sequence.
  byte_range packed;
  std::size_t tiles;
};

struct coded_chunks {
  std::vector<coded_chunk> chunks;
  /// Whether the other side is reached by a packer. Otherwise each range has its `memory`.
  bool needs_packer;
};

/// Cuts the compressed side of a step at the ends of tiles, so that the tiles of each chunk have
/// room for at most `tuning::coded_chunk` bytes. A destination's arrays come whole and in turn.
[[nodiscard]] coded_chunks cut_into_chunks(const copy_plan& plan, const copy_step& step,
                                           side compressed);

}  // namespace ferry::detail
