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

/// Random bytes in memory from `malloc` or from CUDA's own allocators. It is several times the
/// size of any cache, so each next stretch of it is cold.
class arena {
 public:
  arena(memory_kind kind, std::size_t longest_stretch, pin_flags flags = pin_flags::none,
        cache_state cache = cache_state::cold);

  /// Ordinary memory, from `node` if one is given.
  arena(std::size_t longest_stretch, std::optional<int> node);

  [[nodiscard]] memory_kind kind() const noexcept { return kind_; }
  [[nodiscard]] std::byte* data() const noexcept { return data_.get(); }
  [[nodiscard]] std::span<std::byte> all() const noexcept { return {data(), bytes_}; }
  [[nodiscard]] std::byte* next(std::size_t bytes);

  // These use CUDA's calls, not ferry's, so that ferry does not check itself.
  void spoil(std::byte* stretch, std::size_t bytes) const;
  [[nodiscard]] std::span<const std::byte> read(const std::byte* stretch, std::size_t bytes);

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
