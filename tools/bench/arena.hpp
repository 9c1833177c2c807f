#pragma once

#include <ferry/array.hpp>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

namespace ferry::tools {

using detail::memory_kind;

enum class cache_state : unsigned char { cold, hot };

/// A buffer of random bytes from which a benchmark takes one region for each sample. A cold arena
/// is several times the size of any cache, so each new region is uncached. The memory comes from
/// `new` or from CUDA's allocators, not from ferry's pools.
class arena {
 public:
  arena(memory_kind kind, std::size_t largest_region, pin_flags flags = pin_flags::none,
        cache_state cache = cache_state::cold);

  /// Allocates pageable memory, on NUMA node `node` if one is given.
  arena(std::size_t largest_region, std::optional<int> node);

  [[nodiscard]] memory_kind kind() const noexcept { return kind_; }
  [[nodiscard]] std::byte* data() const noexcept { return data_.get(); }
  [[nodiscard]] std::span<std::byte> all() const noexcept { return {data(), bytes_}; }
  [[nodiscard]] std::byte* next(std::size_t bytes);

  // `poison` overwrites a region so that stale bytes cannot pass verification, and `read` returns a
  // region in memory that the CPU can read. Both use CUDA's calls, so that ferry does not check
  // itself.
  void poison(std::byte* region, std::size_t bytes) const;
  [[nodiscard]] std::span<const std::byte> read(const std::byte* region, std::size_t bytes);

 private:
  memory_kind kind_;
  int device_ = current_device().get();
  bool cpu_reads_;
  std::size_t bytes_;
  std::size_t cursor_ = 0;
  std::unique_ptr<std::byte, std::function<void(std::byte*)>> data_;
  host_array<std::byte> read_back_;
};

}  // namespace ferry::tools
