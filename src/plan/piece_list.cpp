#include "plan/piece_list.hpp"

namespace ferry::detail {

const loop_nest* piece_list::keep(const loop_nest& loops) {
  if (loops.rank == 0) {
    return nullptr;
  }
  if (nests_ == nullptr) {
    nests_ = std::make_shared<std::forward_list<loop_nest>>();
  }
  // The arrays of a batch often have one shape.
  return !nests_->empty() && nests_->front() == loops ? &nests_->front()
                                                      : &nests_->emplace_front(loops);
}

void piece_list::add(per_side<position> base, const box& part) {
  add({advanced(base.src, part.src_offset), advanced(base.dst, part.dst_offset)}, part.loops.run,
      keep(part.loops));
}

void piece_list::add(const equal_rows& rows) {
  if (size() == 0) {
    rows_ = rows;
    return;
  }
  if (rows_) {
    write_out_rows();
  }
  append(rows);
}

void piece_list::add_from(const piece_list& other, std::ptrdiff_t first, std::ptrdiff_t end) {
  if (end - first == other.size()) {
    *this = other;
    return;
  }
  element_bytes_ = other.element_bytes_;
  nests_ = other.nests_;
  for (std::ptrdiff_t index = first; index < end; ++index) {
    push(other.entry_at(index));
  }
}

std::ptrdiff_t piece_list::bytes(side which) const noexcept {
  std::ptrdiff_t total = rows_ ? rows_->count * at(0, which).bytes() : 0;
  for (std::ptrdiff_t index = 0; index < std::ssize(entries_); ++index) {
    total += at(index, which).bytes();
  }
  return total;
}

void piece_list::write_out_rows() {
  append(*rows_);  // NOLINT(bugprone-unchecked-optional-access): its callers check
  rows_.reset();
}

void piece_list::append(const equal_rows& rows) {
  // Room comes first, so that running out of memory leaves the list as it was.
  entries_.reserve_more(static_cast<std::size_t>(rows.count));
  for (std::ptrdiff_t index = 0; index < rows.count; ++index) {
    push({{rows.starts.src[index], rows.starts.dst[index]}, rows.run, rows.strided});
  }
}

}  // namespace ferry::detail
