#include "plan/clashes.hpp"

#include "plan/dealing.hpp"
#include "plan/interval.hpp"
#include "plan/overlap.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <limits>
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
  bool solid;
};

struct clash {
  claim first;
  claim second;
  overlap certainty;
};

claim claim_of(const piece& part, side which) {
  return {hull_of(part, which), {&part, which}, part.strided == nullptr};
}

void add_claims(const piece& part, side which, std::vector<claim>& claims) {
  // The hulls of interleaved pieces all meet, and would be compared in pairs. Their runs do not.
  constexpr std::ptrdiff_t most_runs_to_list = 16;
  if (part.strided == nullptr || part.strided->runs() > most_runs_to_list) {
    claims.push_back(claim_of(part, which));
    return;
  }
  for_each_offset(part.strided->axes(), [&](std::ptrdiff_t src, std::ptrdiff_t dst) {
    const auto begin =
        reinterpret_cast<std::uintptr_t>(part.address(which) + (which == side::src ? src : dst));
    claims.push_back(
        {{begin, begin + static_cast<std::uintptr_t>(part.strided->run)}, {&part, which}, true});
  });
}

std::optional<clash> compare(const claim& a, const claim& b) {
  if (!a.hull.meets(b.hull)) {
    return std::nullopt;
  }
  if (a.solid && b.solid) {
    return clash{a, b, overlap::yes};
  }
  const overlap found = find_overlap(a.touched, b.touched);
  return found == overlap::no ? std::nullopt : std::optional(clash{a, b, found});
}

std::optional<clash> sweep(std::vector<claim> claims) {
  std::ranges::sort(claims, {}, [](const claim& each) { return each.hull.begin; });
  std::vector<const claim*> open_writes;
  std::vector<const claim*> open_reads;
  for (const claim& next : claims) {
    const bool writes = next.touched.which == side::dst;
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
      add_claims(pieces[next], side::src, claims);
      add_claims(pieces[next], side::dst, claims);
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
  if (!list.groups().empty() && !sweep(claims_of(pieces, list.groups()))) {
    return;
  }
  if (plainly_apart(pieces)) {
    return;
  }
  if (const auto found = sweep(claims_of(pieces, {}))) {
    refuse(*found);
  }
}

void require_no_clash(std::span<const std::span<const piece>> reads,
                      std::span<const std::span<const piece>> writes) {
  std::vector<claim> claims;
  for (const side which : {side::src, side::dst}) {
    for (const piece& part : std::views::join(which == side::src ? reads : writes)) {
      add_claims(part, which, claims);
    }
  }
  if (const auto found = sweep(std::move(claims))) {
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
