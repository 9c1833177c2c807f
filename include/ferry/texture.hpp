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

/// How a texture is read between the centres of its texels.
enum class filter_mode {
  /// The nearest texel.
  point,
  /// An interpolation of the neighbouring texels. It needs float texels, or
  /// `read_mode::normalized`.
  linear,
};

/// What a read outside the texture gives. `wrap` and `mirror` need normalized coordinates.
enum class address_mode {
  /// The nearest texel on the edge.
  clamp,
  /// Zero.
  border,
  /// The texture repeats.
  wrap,
  /// The texture repeats, with every other copy reflected.
  mirror,
};

/// What a texture does to a texel as it is read.
enum class read_mode {
  /// Gives the stored value. A 16-bit float comes as a `float`.
  element,
  /// Gives 8- and 16-bit integers as floats in [0, 1], or in [-1, 1] if they are signed.
  normalized,
};

/// How a `texture` is sampled.
struct texture_options {
  /// What a read between texels gives.
  filter_mode filter = filter_mode::point;
  /// What a read outside the texture gives, on every axis.
  address_mode address = address_mode::clamp;
  /// Whether coordinates run over [0, 1) instead of [0, extent).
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
  /// What a read gives: `T`, or for normalized reads and 16-bit floats, as many floats as `T` has
  /// channels.
  using result_type = std::conditional_t<Read == read_mode::normalized || detail::half_float<T>,
                                         detail::float_texel<T>, T>;

  /// A view of no texture, which a kernel must not read.
  texture_view() = default;
  /// Borrows a texture object that was created with the same format, rank and read mode.
  FERRY_HOST_DEVICE explicit texture_view(cudaTextureObject_t handle) noexcept : handle_(handle) {}

  /// The handle, for CUDA's own texture functions.
  [[nodiscard]] FERRY_HOST_DEVICE cudaTextureObject_t get() const noexcept { return handle_; }

#ifdef __CUDACC__
  /// The texel at `index` of a texture over one-axis device memory, which has no filtering or
  /// addressing. Only kernels can read a texture.
  __device__ result_type operator[](int index) const
    requires(Rank == 1)
  {
    return tex1Dfetch<result_type>(handle_, index);
  }

  /// Samples a texture over a one-axis `cuda_array` at `x`.
  __device__ result_type operator()(float x) const
    requires(Rank == 1)
  {
    return tex1D<result_type>(handle_, x);
  }

  /// Samples a 2D texture at column `x` and row `y`.
  __device__ result_type operator()(float x, float y) const
    requires(Rank == 2)
  {
    return tex2D<result_type>(handle_, x, y);
  }

  /// Samples a 3D texture at column `x`, row `y` and plane `z`.
  __device__ result_type operator()(float x, float y, float z) const
    requires(Rank == 3)
  {
    return tex3D<result_type>(handle_, x, y, z);
  }
#endif

 private:
  cudaTextureObject_t handle_ = 0;
};

/// Owns a texture object, through which kernels read memory with filtering and addressing.
/// Move-only.
///
/// Its destructor waits for the work queued on its GPU.
///
/// @tparam T The type of a texel, as for `cuda_array`.
/// @tparam Rank The number of axes: 1, 2 or 3.
/// @tparam Read Whether integers are read as they are, or as normalized floats.
template <detail::texel T, int Rank, read_mode Read = read_mode::element>
class texture {
 public:
  /// No texture, with handle 0.
  texture() = default;

  /// Creates a texture over a CUDA array, whose memory it keeps alive.
  ///
  /// @throws invalid_argument if the array is empty, or for options that the format does not allow.
  explicit texture(const cuda_array<T, Rank>& array, const texture_options& options = {})
      : handle_(detail::create_texture(detail::cuda_array_access::storage(array),
                                       detail::format_of<T>(), options, Read)) {}

  /// Creates a texture over dense one-axis or pitched two-axis device memory, which must outlive
  /// it.
  ///
  /// A whole one-axis `device_array` or 2D `pitched_array` is aligned as textures need. One-axis
  /// memory is read by index, and takes only the default options.
  ///
  /// @throws invalid_argument if the memory is empty or on the host, or for a size, alignment or
  ///         options that the GPU does not allow.
  template <detail::viewable Memory>
    requires(Rank <= 2 && detail::outlives_call<Memory> && detail::view_of<Memory>::rank == Rank &&
             std::same_as<typename detail::view_of<Memory>::value_type, T>)
  explicit texture(Memory&& memory, const texture_options& options = {})
      : handle_(detail::create_texture(detail::layout_of(as_view(memory)), detail::format_of<T>(),
                                       options, Read)) {}

  /// The handle, for CUDA calls. The texture still owns it.
  [[nodiscard]] cudaTextureObject_t get() const noexcept { return *handle_; }
  /// What to pass to a kernel. The texture must outlive the launch.
  [[nodiscard]] texture_view<T, Rank, Read> view() const noexcept {
    return texture_view<T, Rank, Read>(get());
  }

 private:
  detail::owned<cudaTextureObject_t> handle_;
};

}  // namespace ferry
