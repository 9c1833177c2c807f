#include "plan/overlap.hpp"

#include "plan/extents.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <ranges>
#include <vector>

namespace ferry::detail {
namespace {

/// Adds any multiple of `step` from 0 to `step * most`.
struct term {
  std::ptrdiff_t step;
  std::ptrdiff_t most;
};

/// Decides whether some choice from each term adds up to a given total.
class sum_search {
 public:
  explicit sum_search(std::vector<term> terms) {
    std::ranges::sort(terms, {}, &term::step);
    for (const term& next : terms) {
      if (next.step == 0 || next.most == 0) {
        continue;
      }
      // A finer term that fills the gaps between this one's steps simply grows longer.
      const auto finer = std::ranges::find_if(terms_, [&](const term& other) {
        return next.step % other.step == 0 && other.most >= next.step / other.step - 1;
      });
      if (finer != terms_.end()) {
        finer->most += next.step / finer->step * next.most;
      } else {
        terms_.push_back(next);
      }
    }
    for (const term& each : terms_) {
      most_of_first_.push_back(most_of_first_.back() + each.step * each.most);
    }
  }

  overlap reaches(std::ptrdiff_t total) { return search(terms_.size(), total); }

 private:
  static constexpr int step_budget = 1 << 20;

  /// The coarse terms give only multiples of their common divisor; the fine ones must do the rest.
  [[nodiscard]] bool ruled_out(std::size_t count, std::ptrdiff_t total) const {
    std::ptrdiff_t divisor = 0;
    for (std::size_t fine = count; fine-- > 0;) {
      divisor = std::gcd(divisor, terms_[fine].step);
      if (total % divisor > most_of_first_[fine]) {
        return true;
      }
    }
    return false;
  }

  overlap search(std::size_t count, std::ptrdiff_t total) {
    if (total < 0 || total > most_of_first_[count] || ruled_out(count, total)) {
      return overlap::no;
    }
    if (count == 0) {
      return overlap::yes;
    }
    const term coarsest = terms_[count - 1];
    for (std::ptrdiff_t rest =
             total - std::min(coarsest.most, total / coarsest.step) * coarsest.step;
         rest <= std::min(total, most_of_first_[count - 1]); rest += coarsest.step) {
      if (++steps_ > step_budget) {
        return overlap::undecided;
      }
      if (const overlap found = search(count - 1, rest); found != overlap::no) {
        return found;
      }
    }
    return overlap::no;
  }

  std::vector<term> terms_;
  std::vector<std::ptrdiff_t> most_of_first_{0};
  int steps_ = 0;
};

void append_terms(footprint touched, std::vector<term>& terms) {
  terms.push_back({1, touched.run - 1});
  for (const axis& each : touched.axes()) {
    terms.push_back({std::abs(each.stride(touched.which)), each.extent - 1});
  }
}

}  // namespace

overlap find_overlap(footprint a, footprint b) {
  if (!a.bounds().meets(b.bounds())) {
    return overlap::no;
  }
  // They share a byte if steps up from a's first byte and steps down from b's last can add up to
  // the distance between the two.
  std::vector<term> terms;
  append_terms(a, terms);
  append_terms(b, terms);
  return sum_search(std::move(terms))
      .reaches(static_cast<std::ptrdiff_t>(b.bounds().end - 1 - a.bounds().begin));
}

overlap find_overlap(const layout& a, const layout& b) {
  if (std::ranges::count(a.extents, 0) + std::ranges::count(b.extents, 0) > 0) {
    return overlap::no;
  }
  const loop_nest a_loops = loops_of(a);
  const loop_nest b_loops = loops_of(b);
  return find_overlap(footprint{position_of(a.data), a_loops.run, &a_loops},
                      footprint{position_of(b.data), b_loops.run, &b_loops});
}

overlap find_self_overlap(const loop_nest& loops) {
  const loop_nest sorted = ordered_by(loops, side::dst).loops;
  const std::span<const axis> axes = sorted.axes();
  std::vector<term> differences{{1, 2 * (sorted.run - 1)}};
  std::ptrdiff_t inner_span = sorted.run - 1;
  for (const axis& each : std::views::reverse(axes)) {
    if (each.dst_stride == 0) {
      return overlap::yes;
    }
    if (each.dst_stride <= inner_span) {
      // Can one or more steps along this axis be undone by steps either way along the inner ones?
      std::vector<term> terms = differences;
      terms.push_back({each.dst_stride, each.extent - 2});
      const overlap found = sum_search(std::move(terms)).reaches(inner_span - each.dst_stride);
      if (found != overlap::no) {
        return found;
      }
    }
    differences.push_back({each.dst_stride, 2 * (each.extent - 1)});
    inner_span += each.dst_stride * (each.extent - 1);
  }
  return overlap::no;
}

}  // namespace ferry::detail
