#pragma once

#include "plan/interval.hpp"
#include "plan/shape.hpp"

#include <ferry/detail/operand.hpp>

#include <cstdint>
#include <span>
#include <vector>

namespace ferry::detail {

/// Where the blocks of one side start: as a row table says, or else `stride` apart from `base`,
/// at `positions` if there are any. It borrows the table and the positions.
struct block_starts {
  std::byte* base = nullptr;
  std::ptrdiff_t stride = 0;
  const std::int64_t* positions = nullptr;
  const void* row_table = nullptr;
  row_reader read_rows = nullptr;
  /// Added to each.
  std::ptrdiff_t offset = 0;

  [[nodiscard]] bool evenly_spaced() const noexcept {
    return positions == nullptr && read_rows == nullptr;
  }

  [[nodiscard]] std::byte* operator[](std::ptrdiff_t index) const {
    if (read_rows != nullptr) {
      row_span row{};
      read_rows(row_table, index, 1, &row);
      return erase_pointer(row.data) + offset;
    }
    return base + (positions == nullptr ? index : positions[index]) * stride + offset;
  }
};

/// Enough to find where one side's blocks live, mostly without visiting each.
struct whereabouts {
  interval hull;
  /// Otherwise they are rows, each of which may lie anywhere.
  bool one_array = false;
  /// Of rows: one from each frame in which any starts, or none if those are too many.
  std::vector<std::byte*> samples = {};
};

/// Pieces of one shape, each worked out when it is needed. Listing them instead would take memory
/// for every row, and for short rows as long as copying them.
struct series {
  block_starts src;
  block_starts dst;
  std::ptrdiff_t count;
  std::ptrdiff_t bytes_each;
  const shape* strided;
  whereabouts reads = {};
  whereabouts writes = {};

  [[nodiscard]] piece operator[](std::ptrdiff_t index) const {
    return {src[index], dst[index], bytes_each, strided};
  }
};

/// Borrows a stretch of a list of pieces, or of a series.
class piece_range {
 public:
  class iterator {
   public:
    iterator(const piece_range& all, std::ptrdiff_t index) : all_(&all), index_(index) {}

    piece operator*() const { return (*all_)[index_]; }
    void operator++() noexcept { ++index_; }
    friend bool operator==(const iterator&, const iterator&) = default;

   private:
    const piece_range* all_;
    std::ptrdiff_t index_;
  };

  piece_range() = default;
  piece_range(std::span<const piece> list) : list_(list.data()), count_(std::ssize(list)) {}
  piece_range(const piece& only) : list_(&only), count_(1) {}
  piece_range(const series& all) : series_(&all), count_(all.count) {}

  [[nodiscard]] std::ptrdiff_t size() const noexcept { return count_; }
  [[nodiscard]] iterator begin() const noexcept { return {*this, 0}; }
  [[nodiscard]] iterator end() const noexcept { return {*this, count_}; }

  [[nodiscard]] piece operator[](std::ptrdiff_t index) const {
    return series_ != nullptr ? (*series_)[first_ + index] : list_[first_ + index];
  }

  [[nodiscard]] piece_range stretch(std::ptrdiff_t first, std::ptrdiff_t count) const noexcept {
    piece_range part = *this;
    part.first_ += first;
    part.count_ = count;
    return part;
  }

  /// The series, if this is all of one; otherwise null.
  [[nodiscard]] const series* whole_series() const noexcept {
    return series_ != nullptr && count_ == series_->count ? series_ : nullptr;
  }

 private:
  const piece* list_ = nullptr;
  const series* series_ = nullptr;
  std::ptrdiff_t first_ = 0;
  std::ptrdiff_t count_ = 0;
};

}  // namespace ferry::detail
