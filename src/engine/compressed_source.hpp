#pragma once

#include "memory/compressed_store.hpp"

namespace ferry::detail {

/// A compressed array, as one run of a plan reads it.
struct compressed_source {
  std::shared_ptr<const compressed_contents> contents;
  tile_format format;
  /// Its original size.
  std::size_t bytes = 0;
  /// A kernel is still writing it, so the CPU may read its offsets only in the stream's order.
  bool being_written = false;
};

}  // namespace ferry::detail
