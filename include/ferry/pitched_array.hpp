#pragma once

#include <ferry/detail/buffer.hpp>
#include <ferry/space.hpp>
#include <ferry/view.hpp>

#include <cstddef>

namespace ferry {

/// Owns a 2D or 3D device array whose rows each start on an aligned address, as those of
/// `cudaMallocPitch` do. Move-only.
///
/// Kernels index its `view()`, which does the pitch arithmetic. The elements are uninitialised, and
/// the rules for streams and release are those of `array`.
template <class T, int Rank = 2>
class pitched_array : public detail::array_base<T, Rank, device_space> {
  static_assert(Rank == 2 || Rank == 3, "a pitched array has two or three axes");

 public:
  /// An array of no elements, like one that was moved from.
  pitched_array() = default;

  /// Allocates an array from `Rank` extents, slowest axis first, and then in any order a
  /// `device_id`, a stream or a `device_allocator`.
  ///
  /// @throws invalid_argument if an extent is negative, the size overflows, or the GPU does not
  ///         exist.
  /// @throws out_of_memory if the GPU is full.
  template <class... Args, detail::stream_zero Zero = detail::callers_stream_zero>
    requires detail::extents_then_options<Rank, device_space, Args...>
  explicit pitched_array(Args&&... args) {
    allocate(detail::split_arguments<Rank, Zero>(args...));
  }

  /// Allocates an array with the extents in one argument: `pitched_array(other.extents())`.
  template <detail::option_for<device_space>... Options,
            detail::stream_zero Zero = detail::callers_stream_zero>
  explicit pitched_array(const dims<Rank>& extents, Options&&... options) {
    allocate({extents, detail::collect_options<Zero>(options...)});
  }

  /// The number of bytes from the start of one row to the start of the next.
  [[nodiscard]] std::size_t pitch() const noexcept {
    return static_cast<std::size_t>(this->view().stride(Rank - 2));
  }

 private:
  void allocate(const detail::array_request<Rank>& request) {
    dims<Rank> padded = request.extents;
    padded[Rank - 1] = static_cast<std::ptrdiff_t>(
        detail::pitch_for(detail::bytes_of({padded.data() + (Rank - 1), 1}, sizeof(T))));
    const std::size_t bytes = detail::bytes_of({padded.data(), Rank}, 1);
    dims<Rank> strides = ferry::view<char, Rank>(nullptr, padded).strides();
    strides[Rank - 1] = sizeof(T);
    this->adopt(detail::allocate(detail::memory_kind::device, bytes, request.options),
                {nullptr, request.extents, strides});
  }
};

}  // namespace ferry
