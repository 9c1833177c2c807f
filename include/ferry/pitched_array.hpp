#pragma once

#include <ferry/detail/buffer.hpp>
#include <ferry/space.hpp>
#include <ferry/view.hpp>

#include <cstddef>

namespace ferry {

/// A 2D or 3D device array whose rows each start on an aligned address. Kernels index its
/// `view()`, which does the pitch arithmetic. It takes the arguments of a `device_array`.
template <class T, int Rank = 2>
class pitched_array : public detail::array_base<T, Rank, device_space> {
  static_assert(Rank == 2 || Rank == 3, "a pitched array has two or three axes");

 public:
  pitched_array() = default;

  template <class... Args, detail::stream_zero Zero = detail::callers_stream_zero>
    requires detail::extents_then_options<Rank, device_space, Args...>
  explicit pitched_array(Args&&... args) {
    allocate(detail::split_arguments<Rank, Zero>(args...));
  }

  template <detail::option_for<device_space>... Options,
            detail::stream_zero Zero = detail::callers_stream_zero>
  explicit pitched_array(const dims<Rank>& extents, Options&&... options) {
    allocate({extents, detail::collect_options<Zero>(options...)});
  }

  /// The bytes from one row to the next.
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
