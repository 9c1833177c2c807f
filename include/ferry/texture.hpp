#pragma once

#include <ferry/as_view.hpp>
#include <ferry/cuda_array.hpp>
#include <ferry/detail/config.hpp>
#include <ferry/detail/operand.hpp>
#include <ferry/detail/resource.hpp>
#include <ferry/detail/texel.hpp>

#include <cuda_runtime_api.h>

#include <concepts>
#include <cstddef>
#include <type_traits>

namespace ferry {

enum class filter_mode { point, linear };

/// What a read outside the texture gives. `wrap` and `mirror` need normalized coordinates.
enum class address_mode { clamp, border, wrap, mirror };

/// `normalized` reads 8- and 16-bit integers as floats in [0, 1], or [-1, 1] if signed.
enum class read_mode { element, normalized };

struct texture_options {
  filter_mode filter = filter_mode::point;
  address_mode address = address_mode::clamp;
  /// Coordinates run over [0, 1) instead of [0, extent).
  bool normalized_coordinates = false;
};

namespace detail {

[[nodiscard]] FERRY_API owned<cudaTextureObject_t> create_texture(const array_storage& array,
                                                                  texel_format format,
                                                                  const texture_options& options,
                                                                  read_mode read);
[[nodiscard]] FERRY_API owned<cudaTextureObject_t> create_texture(const layout& memory,
                                                                  texel_format format,
                                                                  const texture_options& options,
                                                                  read_mode read);

}  // namespace detail

/// What a kernel takes, by value, to read a `texture`. Coordinates come fastest first, as in
/// CUDA: x is the column. The centre of texel `i` is at `i + 0.5`.
template <detail::texel T, int Rank, read_mode Read = read_mode::element>
class texture_view {
 public:
  /// `T`, or floats with as many channels for normalized reads and for 16-bit floats.
  using result_type = std::conditional_t<Read == read_mode::normalized || detail::half_float<T>,
                                         detail::float_texel<T>, T>;

  texture_view() = default;
  FERRY_HOST_DEVICE explicit texture_view(cudaTextureObject_t handle) noexcept : handle_(handle) {}

  [[nodiscard]] FERRY_HOST_DEVICE cudaTextureObject_t get() const noexcept { return handle_; }

#ifdef __CUDACC__
  /// Reads a texture over one-axis device memory, which has no filtering or addressing.
  __device__ result_type operator[](int index) const
    requires(Rank == 1)
  {
    return tex1Dfetch<result_type>(handle_, index);
  }
  __device__ result_type operator()(float x) const
    requires(Rank == 1)
  {
    return tex1D<result_type>(handle_, x);
  }
  __device__ result_type operator()(float x, float y) const
    requires(Rank == 2)
  {
    return tex2D<result_type>(handle_, x, y);
  }
  __device__ result_type operator()(float x, float y, float z) const
    requires(Rank == 3)
  {
    return tex3D<result_type>(handle_, x, y, z);
  }
#endif

 private:
  cudaTextureObject_t handle_ = 0;
};

/// Owns a texture object. Destruction waits for the work queued on its GPU.
template <detail::texel T, int Rank, read_mode Read = read_mode::element>
class texture {
 public:
  texture() = default;

  /// Over a CUDA array, whose memory it keeps alive.
  ///
  /// @throws invalid_argument for options that the format does not allow.
  explicit texture(const cuda_array<T, Rank>& array, const texture_options& options = {})
      : handle_(detail::create_texture(detail::cuda_array_access::storage(array),
                                       detail::format_of<T>(), options, Read)) {}

  /// Over dense one-axis or pitched two-axis device memory, which must outlive it.
  ///
  /// @throws invalid_argument for a size or alignment that the GPU lacks.
  template <detail::viewable Memory>
    requires(Rank <= 2 && detail::outlives_call<Memory> && detail::view_of<Memory>::rank == Rank &&
             std::same_as<typename detail::view_of<Memory>::value_type, T>)
  explicit texture(Memory&& memory, const texture_options& options = {})
      : handle_(detail::create_texture(detail::layout_of(as_view(memory)), detail::format_of<T>(),
                                       options, Read)) {}

  [[nodiscard]] cudaTextureObject_t get() const noexcept { return *handle_; }
  [[nodiscard]] texture_view<T, Rank, Read> view() const noexcept {
    return texture_view<T, Rank, Read>(get());
  }

 private:
  detail::owned<cudaTextureObject_t> handle_;
};

}  // namespace ferry
