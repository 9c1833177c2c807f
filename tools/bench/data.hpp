#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace ferry::tools {

/// The largest buffer size at which all of a suite's buffers still fit in host memory.
[[nodiscard]] std::size_t largest_buffer();

/// Throws `out_of_memory` if `bytes` exceeds `largest_buffer()`, so that the user gets a message
/// and not the system's out-of-memory killer.
void require_room(std::size_t bytes);

/// Calls `visit(first, count)` for parts of [0, total), on many threads.
void for_each_part(std::size_t total, const std::function<void(std::size_t, std::size_t)>& visit,
                   std::size_t item_bytes = 1);

template <class Predicate>
[[nodiscard]] bool holds_for_all(std::size_t total, Predicate holds, std::size_t item_bytes = 1) {
  std::atomic<bool> all = true;
  for_each_part(
      total,
      [&](std::size_t first, std::size_t count) {
        for (std::size_t at = first; at < first + count; ++at) {
          if (!holds(at)) {
            all = false;
          }
        }
      },
      item_bytes);
  return all;
}

[[nodiscard]] bool same_bytes(const std::byte* a, const std::byte* b, std::size_t count);

void fill_random(std::span<std::byte> bytes);

/// The side of the square matrix of floats that takes about `bytes`.
[[nodiscard]] std::size_t side_of_square(std::size_t bytes);

/// Uniform in [-1, 1], in memory from `new`.
[[nodiscard]] std::unique_ptr<float[]> random_floats(std::size_t count);

}  // namespace ferry::tools
