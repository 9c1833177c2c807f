#pragma once

#include "support/support.hpp"

#include <ferry/detail/operand.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace ferry::test {

using numbers = std::vector<std::ptrdiff_t>;

/// Elements with random gaps, axis order and directions, between guard bytes.
struct random_layout {
  random_layout(std::mt19937_64& random, numbers shape, std::ptrdiff_t element, bool may_broadcast)
      : extents(std::move(shape)), strides(extents.size()), element_bytes(element) {
    const auto sometimes = [&](std::ptrdiff_t one_in) { return between(random, 1, one_in) == 1; };
    const std::ptrdiff_t grain = sometimes(4) ? 1 : element;
    std::vector<std::size_t> order(extents.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (sometimes(2)) {
      std::ranges::shuffle(order, random);
    }
    origin = 64 + grain * between(random, 0, 3);
    std::ptrdiff_t span = element;
    for (const std::size_t axis : order) {
      if (may_broadcast && sometimes(8)) {
        continue;
      }
      const std::ptrdiff_t stride = span + (sometimes(3) ? grain * between(random, 1, 4) : 0);
      span = stride * extents[axis];
      strides[axis] = sometimes(5) ? -stride : stride;
      origin += strides[axis] < 0 ? span - stride : 0;
    }
    allocation = static_cast<std::size_t>(span + 128 + 3 * grain);
  }

  [[nodiscard]] detail::layout over(const block& memory) const {
    return {memory.data() + origin, element_bytes, extents, strides};
  }

  /// Each element's offset, in row-major order.
  [[nodiscard, gnu::no_sanitize("thread")]] numbers offsets() const {
    numbers all{origin};
    for (std::size_t axis = 0; axis < extents.size(); ++axis) {
      const std::ptrdiff_t extent = extents[axis];
      const std::ptrdiff_t stride = strides[axis];
      numbers longer(all.size() * static_cast<std::size_t>(extent));
      std::ptrdiff_t* next = longer.data();
      for (const std::ptrdiff_t base : all) {
        for (std::ptrdiff_t index = 0; index < extent; ++index) {
          *next++ = base + index * stride;
        }
      }
      all = std::move(longer);
    }
    return all;
  }

  numbers extents;
  numbers strides;
  std::ptrdiff_t element_bytes;
  std::ptrdiff_t origin = 0;
  std::size_t allocation = 0;
};

/// Up to six axes, with up to about `max_elements` in all.
inline numbers random_extents(std::mt19937_64& random, std::ptrdiff_t max_elements) {
  numbers extents(static_cast<std::size_t>(between(random, 0, 6)));
  for (std::ptrdiff_t& extent : extents) {
    extent = between(random, 1, std::min(max_elements, one_of(random, numbers{3, 10, 70, 2000})));
    max_elements /= extent;
  }
  std::ranges::shuffle(extents, random);
  return extents;
}

using strided_copier = std::function<void(const detail::layout& src, const detail::layout& dst)>;

/// Checks one random copy against a naive loop.
inline void check_random_copy(std::uint64_t seed, const std::vector<location>& places,
                              const strided_copier& run) {
  std::mt19937_64 random(seed);
  const std::ptrdiff_t element = one_of(random, numbers{1, 2, 3, 4, 4, 8, 12, 16, 20, 64, 300});
  const numbers extents = random_extents(random, std::min<std::ptrdiff_t>(12000, 400000 / element));
  const random_layout read(random, extents, element, true);
  const random_layout written(random, extents, element, false);
  const location from = one_of(random, places);
  const location to = one_of(random, places);
  const bytes source = random_bytes(read.allocation, seed);
  bytes expected = random_bytes(written.allocation, ~seed);
  const block src(from, source);
  const block dst(to, expected);

  run(read.over(src), written.over(dst));

  const numbers sources = read.offsets();
  const numbers targets = written.offsets();
  for (std::size_t index = 0; index < sources.size(); ++index) {
    std::memcpy(expected.data() + targets[index], source.data() + sources[index],
                static_cast<std::size_t>(element));
  }
  ASSERT_TRUE(same(dst.contents(), expected)) << "seed " << seed << ", " << from << " to " << to;
  ASSERT_TRUE(same(src.contents(), source)) << "seed " << seed;
}

}  // namespace ferry::test
