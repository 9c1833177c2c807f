#pragma once

#include <ferry/cuda_array.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/detail/resource.hpp>
#include <ferry/detail/texel.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>

namespace ferry {
namespace detail {

[[nodiscard]] FERRY_API owned<cudaSurfaceObject_t> create_surface(
    const array_storage& array, std::span<const std::ptrdiff_t> extents);

/// A type of `Bytes` that CUDA's surface functions take; they do not take every texel type.
template <std::size_t Bytes>
using surface_word = std::conditional_t<
    Bytes == 1, unsigned char,
    std::conditional_t<
        Bytes == 2, unsigned short,
        std::conditional_t<Bytes == 4, unsigned, std::conditional_t<Bytes == 8, uint2, uint4>>>>;

}  // namespace detail

/// What a kernel takes, by value, to read and write a `surface`. Coordinates count elements and
/// come fastest first: x is the column. Outside the array, reads give zero and writes are dropped.
template <detail::texel T, int Rank>
class surface_view {
 public:
  /// A view of no surface, which a kernel must not use.
  surface_view() = default;
  /// Borrows a surface object whose elements are `T` and which has `Rank` axes.
  FERRY_HOST_DEVICE explicit surface_view(cudaSurfaceObject_t handle) noexcept : handle_(handle) {}

  /// The handle, for CUDA's own surface functions.
  [[nodiscard]] FERRY_HOST_DEVICE cudaSurfaceObject_t get() const noexcept { return handle_; }

#ifdef __CUDACC__
  /// The element at `(x)`, `(x, y)` or `(x, y, z)`. Only kernels can call it.
  template <class... Index>
    requires(sizeof...(Index) == Rank - 1)
  __device__ T read(int x, Index... rest) const {
    word bits;
    if constexpr (Rank == 1) {
      surf1Dread(&bits, handle_, x * element_bytes, cudaBoundaryModeZero);
    } else if constexpr (Rank == 2) {
      surf2Dread(&bits, handle_, x * element_bytes, rest..., cudaBoundaryModeZero);
    } else {
      surf3Dread(&bits, handle_, x * element_bytes, rest..., cudaBoundaryModeZero);
    }
    T value;
    memcpy(&value, &bits, sizeof(T));
    return value;
  }

  /// Sets the element at `(x)`, `(x, y)` or `(x, y, z)` to `value`. Only kernels can call it.
  template <class... Index>
    requires(sizeof...(Index) == Rank - 1)
  __device__ void write(T value, int x, Index... rest) const {
    word bits;
    memcpy(&bits, &value, sizeof(T));
    if constexpr (Rank == 1) {
      surf1Dwrite(bits, handle_, x * element_bytes, cudaBoundaryModeZero);
    } else if constexpr (Rank == 2) {
      surf2Dwrite(bits, handle_, x * element_bytes, rest..., cudaBoundaryModeZero);
    } else {
      surf3Dwrite(bits, handle_, x * element_bytes, rest..., cudaBoundaryModeZero);
    }
  }
#endif

 private:
  using word = detail::surface_word<sizeof(T)>;
  static constexpr int element_bytes = sizeof(T);

  cudaSurfaceObject_t handle_ = 0;
};

/// Owns a surface object, through which kernels read and write a `cuda_array`. Move-only.
///
/// It keeps the array's memory alive. Its destructor waits for the work queued on its GPU.
template <detail::texel T, int Rank>
class surface {
 public:
  /// No surface, with handle 0.
  surface() = default;

  /// Creates a surface over `array`, on the array's GPU.
  ///
  /// @throws invalid_argument if the array is empty, or larger than the GPU's surfaces can be.
  explicit surface(cuda_array<T, Rank>& array)
      : handle_(detail::create_surface(detail::cuda_array_access::storage(array),
                                       {array.extents().data(), Rank})) {}

  /// The handle, for CUDA calls. The surface still owns it.
  [[nodiscard]] cudaSurfaceObject_t get() const noexcept { return *handle_; }
  /// What to pass to a kernel. The surface must outlive the launch.
  [[nodiscard]] surface_view<T, Rank> view() const noexcept { return surface_view<T, Rank>(get()); }

 private:
  detail::owned<cudaSurfaceObject_t> handle_;
};

}  // namespace ferry
