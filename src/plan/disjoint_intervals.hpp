#pragma once

#include "plan/footprint.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

// Whether many intervals, none of them empty, share no position. Sorting them would take as long as
// copying rows of a few kilobytes does, so the usual arrangements are decided in linear time.
namespace ferry::detail {

struct interval_summary {
  std::size_t count = 0;
  interval bounds = {};
  std::size_t shortest = std::numeric_limits<std::size_t>::max();
  std::size_t longest = 0;
};

[[nodiscard]] inline bool disjoint_by_sorting(std::span<interval> all) {
  std::ranges::sort(all, {}, &interval::begin);
  return std::ranges::adjacent_find(all, &interval::meets) == all.end();
}

/// Decides by a bucket sort of what `for_each(visit)` gives, unless the intervals are too sparse.
/// A bucket is no longer than the shortest interval, so two that begin in one bucket overlap.
template <class ForEach>
[[nodiscard]] std::optional<bool> disjoint_by_buckets(interval_summary all, ForEach&& for_each) {
  constexpr std::size_t largest_bucket = 32768;
  const int shift = std::countr_zero(std::bit_floor(std::min(all.shortest, largest_bucket)));
  const std::size_t buckets = (all.bounds.size() >> shift) + 1;
  const bool one_length = all.shortest == all.longest;
  if (buckets / (one_length ? 32 : 16) > all.count) {
    return std::nullopt;
  }
  // Each entry is 0, or 1 plus the offset at which an interval begins in that bucket. Entries are
  // small, so that many fit in the cache.
  std::vector<std::uint16_t> begins(buckets);
  std::vector<std::size_t> lengths(one_length ? 0 : buckets);
  bool disjoint = true;
  for_each([&](interval each) {
    const std::size_t offset = each.begin - all.bounds.begin;
    const std::size_t bucket = offset >> shift;
    const auto entry = static_cast<std::uint16_t>(offset - (bucket << shift) + 1);
    disjoint &= std::exchange(begins[bucket], entry) == 0;
    if (!one_length) {
      lengths[bucket] = each.size();
    }
  });
  std::size_t end = 0;
  for (std::size_t bucket = 0; bucket < buckets; ++bucket) {
    if (begins[bucket] != 0) {
      const std::size_t begin = (bucket << shift) + begins[bucket] - 1;
      disjoint &=
          begin >= std::exchange(end, begin + (one_length ? all.shortest : lengths[bucket]));
    }
  }
  return disjoint;
}

/// The bounds of all that `for_each(visit)` gives, or nothing if two of them overlap.
template <class ForEach>
[[nodiscard]] std::optional<interval> bounds_if_disjoint(ForEach&& for_each) {
  // Rows that were allocated one after another lie side by side in a few heaps. Joining such
  // neighbours, across the gaps that an allocator leaves, gives few intervals to sort.
  constexpr std::size_t max_joined = 4096;
  constexpr std::size_t allocator_gap = 64;
  std::vector<interval> joined;
  interval bounds;
  bool ascending = true;
  const auto end_group = [&](interval neighbours) {
    ascending = ascending && neighbours.begin >= bounds.end;
    bounds.include(neighbours);
    if (joined.size() < max_joined) {
      joined.push_back(neighbours);
    }
  };
  interval group;
  for_each([&](interval next) {
    // A gap below zero wraps around, and so counts as too wide.
    const std::size_t too_wide = std::max(next.size(), allocator_gap);
    if (group.empty()) {
      group = next;
    } else if (next.begin - group.end < too_wide) {
      group.end = next.end;
    } else if (group.begin - next.end < too_wide) {
      group.begin = next.begin;
    } else {
      end_group(std::exchange(group, next));
    }
  });
  end_group(group);
  if (ascending || (joined.size() < max_joined && disjoint_by_sorting(joined))) {
    return bounds;
  }
  interval_summary all{.bounds = bounds};
  for_each([&](interval each) {
    all = {all.count + 1, bounds, std::min(all.shortest, each.size()),
           std::max(all.longest, each.size())};
  });
  std::optional<bool> disjoint = disjoint_by_buckets(all, for_each);
  if (!disjoint) {
    joined.clear();
    for_each([&](interval each) { joined.push_back(each); });
    disjoint = disjoint_by_sorting(joined);
  }
  return *disjoint ? std::optional(bounds) : std::nullopt;
}

}  // namespace ferry::detail
