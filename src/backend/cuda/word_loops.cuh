#pragma once

#include "backend/cuda/launch.cuh"
#include "plan/loop_nest.hpp"

#include <bit>
#include <cstdint>

namespace ferry::detail {

/// Launches are cut to this many words, so that kernels count in 32 bits. Offsets stay 64-bit.
inline constexpr std::ptrdiff_t max_words_per_launch = std::ptrdiff_t{1} << 30;

/// Divides numbers below 2^31 by a fixed one, with a multiplication and a shift.
struct divider {
  unsigned divisor;
  unsigned multiplier;
  unsigned shift;

  static divider by(std::ptrdiff_t value) {
    const auto divisor = static_cast<std::uint64_t>(value);
    const auto shift = static_cast<unsigned>(std::bit_width(divisor - 1));
    const std::uint64_t excess = (std::uint64_t{1} << shift) - divisor;
    return {static_cast<unsigned>(divisor), static_cast<unsigned>((excess << 32U) / divisor + 1),
            shift};
  }

  /// Returns the remainder, and leaves the quotient in `value`.
  __device__ unsigned take_digit(unsigned& value) const {
    const unsigned quotient = (__umulhi(value, multiplier) + value) >> shift;
    const unsigned remainder = value - quotient * divisor;
    value = quotient;
    return remainder;
  }
};

struct offsets {
  std::int64_t src;
  std::int64_t dst;
};

/// Computes each side's offset from the index of an iteration. Launch time grows with the
/// size of the arguments, so the usual few axes get a `Capacity` of their own.
template <int Capacity>
struct offset_calculator {
  struct loop {
    divider extent;
    offsets stride;
  };

  unsigned iterations = 1;
  int rank = 0;
  /// Innermost first.
  loop levels[Capacity];

  void add_outer(const axis& each) {
    if (each.extent > 1) {
      levels[rank++] = {divider::by(each.extent), {each.src_stride, each.dst_stride}};
      iterations *= static_cast<unsigned>(each.extent);
    }
  }

  /// One iteration for each word of `loops`.
  static offset_calculator over_words(const loop_nest& loops, std::ptrdiff_t word_bytes) {
    offset_calculator nest{};
    nest.add_outer({loops.run / word_bytes, word_bytes, word_bytes});
    for (std::size_t level = loops.axes().size(); level-- > 0;) {
      nest.add_outer(loops.axes()[level]);
    }
    return nest;
  }

  __device__ offsets at(unsigned iteration) const {
    offsets total{0, 0};
#pragma unroll(Capacity <= 4 ? Capacity : 1)
    for (int level = 0; level < Capacity; ++level) {
      if (level >= rank) {
        break;
      }
      const unsigned index = levels[level].extent.take_digit(iteration);
      total.src += index * levels[level].stride.src;
      total.dst += index * levels[level].stride.dst;
    }
    return total;
  }
};

/// Calls `use(nest)` with the loops over the words of `loops`.
template <class Use>
void with_word_loops(const loop_nest& loops, std::ptrdiff_t word_bytes, Use&& use) {
  constexpr int few = 4;
  if (loops.rank < few) {
    use(offset_calculator<few>::over_words(loops, word_bytes));
  } else {
    use(offset_calculator<max_rank>::over_words(loops, word_bytes));
  }
}

/// The bits of the run's length and of one side's strides.
inline std::uint64_t alignment_bits(const loop_nest& loops, side which) {
  auto bits = static_cast<std::uint64_t>(loops.run);
  for (const axis& each : loops.axes()) {
    bits |= static_cast<std::uint64_t>(each.stride(which));
  }
  return bits;
}

/// Covers `loops` with boxes of at most `max_bytes`.
template <class Visit>
void for_each_launch(const loop_nest& loops, std::ptrdiff_t max_bytes, Visit&& visit) {
  const std::ptrdiff_t bytes = loops.bytes();
  for (std::ptrdiff_t first = 0; first < bytes;) {
    const box part =
        leading_box(loops, {first, bytes - first < max_bytes ? bytes - first : max_bytes});
    visit(part);
    first += part.loops.bytes();
  }
}

}  // namespace ferry::detail
