#include "plan/pack_map.hpp"

namespace ferry::detail {

pack_map::pack_map(const piece_list& pieces, side which, side lead, bool one_allocation)
    : which_(which) {
  if (pieces.as_rows() != nullptr) {
    map_rows(pieces, lead, one_allocation);
  } else {
    map_pieces(pieces, lead, one_allocation);
  }
}

box pack_map::packing_loops(const footprint& touched, side lead) const {
  box ordered = touched.strided == nullptr ? box() : ordered_by(*touched.strided, lead);
  // A piece that converts its elements has no run of its own.
  ordered.loops.run = std::max(ordered.loops.run, touched.run);
  ordered.loops = with_dense_side(ordered.loops, opposite(which_));
  return ordered;
}

const loop_nest* pack_map::keep(const loop_nest& loops) {
  return loops.rank == 0 ? nullptr : &nests_.emplace_front(loops);
}

void pack_map::map_pieces(const piece_list& pieces, side lead, bool one_allocation) {
  // Neighbouring pieces mostly share their loops, which are then worked out once.
  const loop_nest* last_given = nullptr;
  const loop_nest* kept = nullptr;
  std::ptrdiff_t offset = 0;
  bool last_is_dense = false;
  position last_end = 0;
  for (std::ptrdiff_t index = 0; index < pieces.size(); ++index) {
    const footprint touched = pieces.at(index, which_);
    if (std::exchange(last_given, touched.strided) != touched.strided) {
      const box packing = packing_loops(touched, lead);
      kept = keep(packing.loops);
      offset = packing.offset(which_);
    }
    const position start = advanced(touched.start, offset);
    if (kept != nullptr || !last_is_dense || start != last_end || !one_allocation) {
      // A dense side stays one part, and any other mostly has one for each piece.
      if (parts_.size() == 1) {
        parts_.reserve(static_cast<std::size_t>(pieces.size()));
      }
      parts_.push_back({start, bytes_, kept});
    }
    last_is_dense = kept == nullptr;
    last_end = advanced(start, touched.bytes());
    bytes_ += touched.bytes();
  }
}

void pack_map::map_rows(const piece_list& pieces, side lead, bool one_allocation) {
  bytes_ = pieces.bytes(which_);
  const box row = packing_loops(pieces.at(0, which_), lead);
  row_starts starts = pieces.as_rows()->starts[which_];
  starts.first = advanced(starts.first, row.offset(which_));
  if (starts.listed != nullptr || !one_allocation || row.loops.rank == max_rank) {
    rows_ = {starts, row.loops.bytes(), keep(row.loops), one_allocation && row.loops.rank == 0};
    return;
  }
  // Evenly spaced rows are just one more loop.
  loop_nest all{.run = row.loops.run};
  all.push({pieces.size(), starts.stride, starts.stride});
  for (const axis& inner : row.loops.axes()) {
    all.push(inner);
  }
  parts_.push_back({starts.first, 0, keep(with_dense_side(all, opposite(which_)))});
}

}  // namespace ferry::detail
