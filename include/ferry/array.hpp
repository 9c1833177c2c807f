#pragma once

#include <ferry/detail/buffer.hpp>
#include <ferry/space.hpp>
#include <ferry/view.hpp>

#include <concepts>
#include <cstddef>

namespace ferry {

/// Owns dense, row-major, uninitialised elements in one kind of memory. Move-only.
///
/// Made without a stream, an array is valid on every stream, and its memory is reused only after
/// all the work queued before its release. Made with one, it follows that stream's order.
template <class T, int Rank, class Space>
class array : public detail::array_base<T, Rank, Space> {
  static_assert(!std::same_as<Space, anywhere>, "an array lives in one kind of memory");
  static constexpr bool on_host = detail::host_accessible<Space>;

 public:
  array() = default;

  /// Takes `Rank` extents and then, in any order: a `device_id` (by default the stream's, or the
  /// current one), a stream, `pin_flags` (pinned arrays), a `device_allocator` (device arrays).
  ///
  /// @throws invalid_argument for a bad extent or device; out_of_memory.
  template <class... Args, detail::stream_zero Zero = detail::callers_stream_zero>
    requires detail::extents_then_options<Rank, Space, Args...>
  explicit array(Args&&... args) {
    allocate(detail::split_arguments<Rank, Zero>(args...));
  }

  /// The same, with the extents in one piece: `array(other.extents())`.
  template <detail::option_for<Space>... Options,
            detail::stream_zero Zero = detail::callers_stream_zero>
  explicit array(const dims<Rank>& extents, Options&&... options) {
    allocate({extents, detail::collect_options<Zero>(options...)});
  }

  [[nodiscard]] std::size_t size_bytes() const noexcept { return this->size() * sizeof(T); }

  /// The address that kernels use for memory pinned with `pin_flags::mapped`.
  ///
  /// @throws invalid_argument if the array is not mapped.
  [[nodiscard]] T* device_data()
    requires std::same_as<Space, pinned_space>
  {
    return mapped();
  }
  [[nodiscard]] const T* device_data() const
    requires std::same_as<Space, pinned_space>
  {
    return mapped();
  }

  // The elements in row-major order, wherever the host can reach them.
  [[nodiscard]] T* begin() noexcept
    requires on_host
  {
    return this->data();
  }
  [[nodiscard]] const T* begin() const noexcept
    requires on_host
  {
    return this->data();
  }
  [[nodiscard]] T* end() noexcept
    requires on_host
  {
    return this->data() + this->size();
  }
  [[nodiscard]] const T* end() const noexcept
    requires on_host
  {
    return this->data() + this->size();
  }

  T& operator[](std::size_t index) noexcept
    requires(on_host && Rank == 1)
  {
    return this->data()[index];
  }
  const T& operator[](std::size_t index) const noexcept
    requires(on_host && Rank == 1)
  {
    return this->data()[index];
  }

  template <std::integral... Index>
    requires(on_host && sizeof...(Index) == Rank)
  T& operator()(Index... index) noexcept {
    return this->view()(index...);
  }
  template <std::integral... Index>
    requires(on_host && sizeof...(Index) == Rank)
  const T& operator()(Index... index) const noexcept {
    return this->view()(index...);
  }

 private:
  void allocate(const detail::array_request<Rank>& request) {
    const std::size_t bytes = detail::bytes_of({request.extents.data(), Rank}, sizeof(T));
    this->adopt(detail::allocate(detail::kind_of<Space>, bytes, request.options),
                {nullptr, request.extents});
  }

  [[nodiscard]] T* mapped() const {
    if (this->memory().device_data == nullptr && !this->empty()) {
      detail::throw_not_mapped();
    }
    return static_cast<T*>(this->memory().device_data);
  }
};

/// Ordinary host memory, on huge pages when large. Needs no GPU.
template <class T, int Rank = 1>
using host_array = array<T, Rank, host_space>;

/// Page-locked host memory, from a cache and within the pinned budget.
template <class T, int Rank = 1>
using pinned_array = array<T, Rank, pinned_space>;

/// GPU memory. Host code cannot index it.
template <class T, int Rank = 1>
using device_array = array<T, Rank, device_space>;

/// Managed memory, which moves to whichever processor touches it.
template <class T, int Rank = 1>
using managed_array = array<T, Rank, managed_space>;

}  // namespace ferry
