#pragma once

#include "backend/cuda/launch.cuh"
#include "plan/shape.hpp"

#include <bit>
#include <cstdint>

namespace ferry::detail {

/// Launches are cut to this many words, so that kernels count in 32 bits. Offsets stay 64-bit.
inline constexpr std::ptrdiff_t most_words_per_launch = std::ptrdiff_t{1} << 30;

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

/// Turns the number of a turn of some loops into each side's offset. Launch time grows with the
/// size of the arguments, so the usual few axes get a `Capacity` of their own.
template <int Capacity>
struct loop_nest {
  struct loop {
    divider extent;
    offsets stride;
  };

  unsigned turns = 1;
  int rank = 0;
  /// Innermost first.
  loop loops[Capacity];

  void add_outer(const axis& each) {
    if (each.extent > 1) {
      loops[rank++] = {divider::by(each.extent), {each.src_stride, each.dst_stride}};
      turns *= static_cast<unsigned>(each.extent);
    }
  }

  /// One turn for each word of `form`.
  static loop_nest over_words(const shape& form, std::ptrdiff_t word_bytes) {
    loop_nest nest{};
    nest.add_outer({form.run / word_bytes, word_bytes, word_bytes});
    for (std::size_t level = form.axes().size(); level-- > 0;) {
      nest.add_outer(form.axes()[level]);
    }
    return nest;
  }

  __device__ offsets at(unsigned turn) const {
    offsets total{0, 0};
#pragma unroll(Capacity <= 4 ? Capacity : 1)
    for (int level = 0; level < Capacity; ++level) {
      if (level >= rank) {
        break;
      }
      const unsigned index = loops[level].extent.take_digit(turn);
      total.src += index * loops[level].stride.src;
      total.dst += index * loops[level].stride.dst;
    }
    return total;
  }
};

/// Calls `use(nest)` with the loops over the words of `form`.
template <class Use>
void with_word_loops(const shape& form, std::ptrdiff_t word_bytes, Use&& use) {
  constexpr int few = 4;
  if (form.rank < few) {
    use(loop_nest<few>::over_words(form, word_bytes));
  } else {
    use(loop_nest<max_rank>::over_words(form, word_bytes));
  }
}

/// The bits of the run's length and of one side's strides.
inline std::uint64_t alignment_bits(const shape& form, side which) {
  auto bits = static_cast<std::uint64_t>(form.run);
  for (const axis& each : form.axes()) {
    bits |= static_cast<std::uint64_t>(each.stride(which));
  }
  return bits;
}

/// Covers `form` with boxes of at most `most_bytes`.
template <class Visit>
void for_each_launch(const shape& form, std::ptrdiff_t most_bytes, Visit&& visit) {
  const std::ptrdiff_t bytes = form.bytes();
  for (std::ptrdiff_t first = 0; first < bytes;) {
    const box part =
        leading_box(form, {first, bytes - first < most_bytes ? bytes - first : most_bytes});
    visit(part);
    first += part.form.bytes();
  }
}

}  // namespace ferry::detail
