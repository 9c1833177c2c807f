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
template <class T>
struct pinned_allocator {
  using value_type = T;

  pinned_allocator() = default;
  template <class U>
  constexpr pinned_allocator(const pinned_allocator<U>& /*other*/) noexcept {}

  /// @throws out_of_memory past the pinned budget.
  [[nodiscard]] T* allocate(std::size_t count) {
    return static_cast<T*>(detail::allocate_pinned_elements(count, sizeof(T)));
  }
  void deallocate(T* data, std::size_t /*count*/) noexcept {
    detail::release_pinned_elements(data);
  }

  template <class U>
  constexpr bool operator==(const pinned_allocator<U>& /*other*/) const noexcept {
    return true;
  }
};

}  // namespace ferry
