#pragma once

#include "plan/shape.hpp"

#include <algorithm>
#include <forward_list>
#include <span>
#include <vector>

namespace ferry::detail {

/// Everything that one call copies, whatever it was described as.
class copy_list {
 public:
  /// Pieces [first, first + count), known not to clash among themselves. They read only within
  /// the source of `reads` and write only within the destination of `writes`.
  struct group {
    std::size_t first;
    std::size_t count;
    piece reads;
    piece writes;
  };

  copy_list() = default;
  copy_list(copy_list&&) = default;
  copy_list& operator=(copy_list&&) = default;
  ~copy_list() = default;

  /// Keeps `form` for as long as the list. Returns null for a contiguous one, as `piece` has it.
  const shape* keep(const shape& form) {
    return form.rank == 0 ? nullptr : &shapes_.emplace_front(form);
  }

  void make_room(std::size_t more) {
    if (const std::size_t wanted = pieces_.size() + more; wanted > pieces_.capacity()) {
      pieces_.reserve(std::max(wanted, 2 * pieces_.size()));
    }
  }
  void add(const piece& part) { pieces_.push_back(part); }
  void add(const std::byte* src, std::byte* dst, const box& part) {
    add({src + part.src_offset, dst + part.dst_offset, part.form.bytes(), keep(part.form)});
  }
  void add_group(const group& known) { groups_.push_back(known); }

  /// Takes back the pieces after the first `count`, which must be in no group.
  void truncate(std::size_t count) noexcept { pieces_.resize(count); }

  [[nodiscard]] std::span<const piece> pieces() const noexcept { return pieces_; }
  [[nodiscard]] std::span<const group> groups() const noexcept { return groups_; }

 private:
  std::vector<piece> pieces_;
  std::vector<group> groups_;
  std::forward_list<shape> shapes_;
};

}  // namespace ferry::detail
