#include "plan/clashes.hpp"

#include "plan/dealing.hpp"
#include "plan/interval.hpp"
#include "plan/overlap.hpp"
#include "system/checkpoint.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

namespace ferry::detail {
namespace {

/// Memory that a piece reads or writes: all of `hull`, or only the footprint within it.
struct claim {
  interval hull;
  footprint touched;
  /// The interval by which it is being sorted: its hull, or its place within a period.
  interval key = hull;

  [[nodiscard]] bool writes() const { return touched.which == side::dst; }
  [[nodiscard]] std::span<const axis> axes() const {
    return touched.part->strided == nullptr ? std::span<const axis>()
                                            : touched.part->strided->axes();
  }
};

struct clash {
  claim first;
  claim second;
  overlap certainty;
};

claim claim_of(const piece& part, side which) { return {hull_of(part, which), {&part, which}}; }

std::optional<clash> compare(const claim& a, const claim& b) {
  if (!a.hull.meets(b.hull)) {
    return std::nullopt;
  }
  if (a.axes().empty() && b.axes().empty()) {
    return clash{a, b, overlap::yes};
  }
  const overlap found = find_overlap(a.touched, b.touched);
  return found == overlap::no ? std::nullopt : std::optional(clash{a, b, found});
}

/// Compares every two claims whose hulls meet, unless both only read.
std::optional<clash> compare_pairs(std::span<claim> claims) {
  std::ranges::sort(claims, {}, [](const claim& each) { return each.hull.begin; });
  std::vector<const claim*> open_writes;
  std::vector<const claim*> open_reads;
  for (const claim& next : claims) {
    checkpoint::poll();
    const bool writes = next.writes();
    for (auto* open : {&open_writes, writes ? &open_reads : nullptr}) {
      if (open == nullptr) {
        continue;
      }
      std::erase_if(*open, [&](const claim* each) { return each->hull.end <= next.hull.begin; });
      for (const claim* earlier : *open) {
        if (auto found = compare(*earlier, next)) {
          return found;
        }
      }
    }
    (writes ? open_writes : open_reads).push_back(&next);
  }
  return std::nullopt;
}

/// Where a claim's bytes lie within a period, counted from `origin`. Axes whose strides are whole
/// periods drop out, so each column of a matrix keeps only its place within a row.
interval place_in_period(const claim& each, std::uintptr_t origin, std::uintptr_t period) {
  std::uintptr_t length = each.hull.end - each.hull.begin;
  for (const axis& along : each.axes()) {
    const auto stride = static_cast<std::uintptr_t>(std::abs(along.stride(each.touched.which)));
    length -= stride % period == 0 ? stride * static_cast<std::uintptr_t>(along.extent - 1) : 0;
  }
  const std::uintptr_t begin = (each.hull.begin - origin) % period;
  return {begin, begin + length};
}

/// Sorts claims into groups that share no byte with each other, judged by their places within
/// `period`, or by their hulls if that is 0.
std::vector<std::span<claim>> split(std::span<claim> claims, std::uintptr_t period) {
  const auto by_hull = [](const claim& each) { return each.hull.begin; };
  const std::uintptr_t origin = std::ranges::min(claims | std::views::transform(by_hull));
  std::uintptr_t reached = 0;
  for (claim& each : claims) {
    each.key = period == 0 ? each.hull : place_in_period(each, origin, period);
    reached = std::max(reached, each.key.end);
  }
  std::ranges::sort(claims, {}, [](const claim& each) { return each.key.begin; });
  // A claim that runs past the period's end wraps around, and joins those at its start.
  reached = period == 0 ? 0 : reached - std::min(reached, period);
  auto unwrapped = claims.begin();
  for (; unwrapped != claims.end() && unwrapped->key.begin < reached; ++unwrapped) {
    reached = std::max(reached, unwrapped->key.end);
    unwrapped->key = {unwrapped->key.begin + period, unwrapped->key.end + period};
  }
  if (unwrapped == claims.end()) {
    return {claims};
  }
  std::ranges::rotate(claims, unwrapped);
  std::vector<std::span<claim>> groups;
  for (auto first = claims.begin(), next = first; first != claims.end(); first = next) {
    for (reached = first->key.end; next != claims.end() && next->key.begin < reached; ++next) {
      reached = std::max(reached, next->key.end);
    }
    groups.emplace_back(first, next);
  }
  return groups;
}

/// The periods by which interleaved claims may come apart: their commonest strides, and what all
/// their longest ones have in common.
std::vector<std::uintptr_t> periods_of(std::span<const claim> claims) {
  constexpr std::size_t most_tried = 8;
  std::map<std::uintptr_t, std::size_t> uses;
  std::uintptr_t common = 0;
  for (const claim& each : claims) {
    std::uintptr_t longest = 0;
    for (const axis& along : each.axes()) {
      const auto stride = static_cast<std::uintptr_t>(std::abs(along.stride(each.touched.which)));
      ++uses[stride];
      longest = std::max(longest, stride);
    }
    common = std::gcd(common, longest);
  }
  uses[common] = claims.size();
  uses.erase(0);
  const auto strides = std::views::keys(uses);
  std::vector<std::uintptr_t> periods(strides.begin(), strides.end());
  std::ranges::sort(periods, std::greater(),
                    [&](std::uintptr_t each) { return std::pair(uses[each], each); });
  periods.resize(std::min(periods.size(), most_tried));
  return periods;
}

/// The hulls of interleaved slices all meet, and comparing them in pairs would take quadratic
/// time. So claims are split into ever smaller groups, and only what stays together is compared.
std::optional<clash> find_clash(std::span<claim> claims) {
  constexpr std::size_t few = 8;
  for (std::vector<std::span<claim>> open{claims}; !open.empty();) {
    const std::span<claim> group = open.back();
    open.pop_back();
    if (group.size() < 2 || std::ranges::none_of(group, &claim::writes)) {
      continue;
    }
    std::vector<std::span<claim>> parts{group};
    if (group.size() > few) {
      checkpoint::poll();
      parts = split(group, 0);
      if (parts.size() == 1) {
        for (const std::uintptr_t period : periods_of(group)) {
          parts = split(group, period);
          if (parts.size() > 1) {
            break;
          }
        }
      }
    }
    if (parts.size() > 1) {
      open.insert(open.end(), parts.rbegin(), parts.rend());
    } else if (auto found = compare_pairs(group)) {
      return found;
    }
  }
  return std::nullopt;
}

/// Whether the destinations' hulls, which `writes` sums up, are apart.
bool hulls_apart(piece_range pieces, interval_census writes) {
  const auto for_each = [&](auto&& visit) {
    for (const piece part : pieces) {
      visit(hull_of(part, side::dst));
    }
  };
  if (const std::optional<bool> apart = apart_when_dealt(writes, for_each)) {
    return *apart;
  }
  std::vector<interval> hulls;
  hulls.reserve(writes.count);
  for_each([&](interval written) { hulls.push_back(written); });
  return apart_when_sorted(hulls);
}

/// The claims of `pieces`, where each of `groups` stands in for its own.
std::vector<claim> claims_of(std::span<const piece> pieces,
                             std::span<const copy_list::group> groups) {
  std::vector<claim> claims;
  std::size_t next = 0;
  const auto add_pieces_until = [&](std::size_t end) {
    for (; next < end; ++next) {
      claims.push_back(claim_of(pieces[next], side::src));
      claims.push_back(claim_of(pieces[next], side::dst));
    }
  };
  for (const copy_list::group& each : groups) {
    add_pieces_until(each.first);
    claims.push_back(claim_of(each.reads, side::src));
    claims.push_back(claim_of(each.writes, side::dst));
    next += each.count;
  }
  add_pieces_until(pieces.size());
  return claims;
}

[[noreturn]] void refuse(const clash& found) {
  const bool both_write = found.first.touched.which == found.second.touched.which;
  const std::uintptr_t begin = std::max(found.first.hull.begin, found.second.hull.begin);
  const std::uintptr_t end = std::min(found.first.hull.end, found.second.hull.end);
  throw invalid_argument(
      fmt::format("ferry::copy: {} {} in the {} bytes at {:#x}; {}",
                  both_write ? "two destinations" : "source and destination",
                  found.certainty == overlap::yes ? "overlap" : "may overlap", end - begin, begin,
                  both_write ? "give each piece its own memory"
                             : "copy into a temporary buffer first, then into the destination"));
}

}  // namespace

bool all_miss(piece_range pieces, side which, interval other) {
  bool missed = true;
  for (const piece part : pieces) {
    missed = missed && !hull_of(part, which).meets(other);
  }
  return missed;
}

bool plainly_apart(piece_range pieces) {
  interval reads;
  interval writes;
  bool ascending = true;
  std::uintptr_t shortest = std::numeric_limits<std::uintptr_t>::max();
  std::uintptr_t longest = 0;
  for (const piece part : pieces) {
    const interval written = hull_of(part, side::dst);
    ascending = ascending && written.begin >= writes.end;
    shortest = std::min(shortest, written.end - written.begin);
    longest = std::max(longest, written.end - written.begin);
    writes.include(written);
    reads.include(hull_of(part, side::src));
  }
  const auto count = static_cast<std::size_t>(pieces.size());
  // Rows from several heaps may lie on both sides of the other array.
  return (!reads.meets(writes) || all_miss(pieces, side::src, writes) ||
          all_miss(pieces, side::dst, reads)) &&
         (ascending || hulls_apart(pieces, {count, writes, shortest, longest}));
}

void require_no_clash(const piece& part) {
  if (const auto found = compare(claim_of(part, side::src), claim_of(part, side::dst))) {
    refuse(*found);
  }
}

void require_no_clash(const copy_list& list) {
  const std::span<const piece> pieces = list.pieces();
  if (pieces.size() <= 1) {
    std::ranges::for_each(pieces, [](const piece& part) { require_no_clash(part); });
    return;
  }
  if (!list.groups().empty()) {
    if (std::vector<claim> outlines = claims_of(pieces, list.groups()); !find_clash(outlines)) {
      return;
    }
  }
  if (plainly_apart(pieces)) {
    return;
  }
  std::vector<claim> claims = claims_of(pieces, {});
  if (const auto found = find_clash(claims)) {
    refuse(*found);
  }
}

void require_no_clash(std::span<const std::span<const piece>> reads,
                      std::span<const std::span<const piece>> writes) {
  std::vector<claim> claims;
  for (const side which : {side::src, side::dst}) {
    for (const piece& part : std::views::join(which == side::src ? reads : writes)) {
      claims.push_back(claim_of(part, which));
    }
  }
  if (const auto found = find_clash(claims)) {
    refuse(*found);
  }
}

void require_distinct_destination(const shape& form) {
  if (const overlap found = find_self_overlap(form); found != overlap::no) {
    const reach touched = reach_of(form, side::dst);
    throw invalid_argument(fmt::format(
        "ferry: the destination's elements {} each other: its strides put {} bytes within {}; "
        "a destination needs strides that are not 0 and a pitch of at least its row",
        found == overlap::yes ? "overlap" : "may overlap", form.bytes(),
        touched.high - touched.low));
  }
}

}  // namespace ferry::detail
