#pragma once

#include <ferry/detail/config.hpp>

#include <cstddef>

namespace ferry {
namespace detail {

[[nodiscard]] FERRY_API void* allocate_pinned_elements(std::size_t count,
                                                       std::size_t element_bytes);
FERRY_API void release_pinned_elements(void* data) noexcept;

}  // namespace detail

/// Gives a standard container pinned memory, from the cache and budget of `pinned_array`.
///
/// ```cpp
/// std::vector<int, ferry::pinned_allocator<int>> values(1000);
/// ```
template <class T>
struct pinned_allocator {
  /// The type of the elements.
  using value_type = T;

  /// An allocator, which has no state.
  pinned_allocator() = default;
  /// Converts from the allocator of another element type, as containers require.
  template <class U>
  constexpr pinned_allocator(const pinned_allocator<U>& /*other*/) noexcept {}

  /// Returns uninitialised pinned memory for `count` elements.
  ///
  /// @throws out_of_memory past the pinned budget.
  [[nodiscard]] T* allocate(std::size_t count) {
    return static_cast<T*>(detail::allocate_pinned_elements(count, sizeof(T)));
  }

  /// Returns a block to the cache, which reuses it only after the GPU work now queued has ended.
  void deallocate(T* data, std::size_t /*count*/) noexcept {
    detail::release_pinned_elements(data);
  }

  /// Always true: any pinned allocator can free what another has allocated.
  template <class U>
  constexpr bool operator==(const pinned_allocator<U>& /*other*/) const noexcept {
    return true;
  }
};

}  // namespace ferry
