#pragma once

#include <cuda_runtime_api.h>
#include <vector_types.h>

#include <climits>
#include <concepts>
#include <cstddef>
#include <type_traits>

struct __half;   // NOLINT(bugprone-reserved-identifier): CUDA's own names
struct __half2;  // NOLINT(bugprone-reserved-identifier)

namespace ferry::detail {

template <class T>
concept half_float = std::same_as<T, __half> || std::same_as<T, __half2>;

template <class T>
struct channel_of {
  using type = T;
};
template <class T>
  requires(!half_float<T> && std::is_arithmetic_v<decltype(T::x)>)
struct channel_of<T> {
  using type = decltype(T::x);
};

/// A number, or one of CUDA's vector types such as `uchar4`.
template <class T>
concept texel = half_float<T> || std::is_arithmetic_v<typename channel_of<T>::type>;

template <texel T>
inline constexpr int channel_bytes =
    half_float<T> ? 2 : static_cast<int>(sizeof(typename channel_of<T>::type));

template <texel T>
inline constexpr int channel_count = static_cast<int>(sizeof(T)) / channel_bytes<T>;

struct texel_format {
  int channels = 0;
  int channel_bits = 0;
  cudaChannelFormatKind kind = cudaChannelFormatKindNone;
};

template <texel T>
constexpr texel_format format_of() noexcept {
  using channel = typename channel_of<T>::type;
  const cudaChannelFormatKind integer_kind =
      std::is_signed_v<channel> ? cudaChannelFormatKindSigned : cudaChannelFormatKindUnsigned;
  return {channel_count<T>, channel_bytes<T> * CHAR_BIT,
          std::is_integral_v<channel> ? integer_kind : cudaChannelFormatKindFloat};
}

/// `float`, `float2` or `float4`, with as many channels as `T`.
template <texel T>
using float_texel = std::conditional_t<channel_count<T> == 1, float,
                                       std::conditional_t<channel_count<T> == 2, float2, float4>>;

}  // namespace ferry::detail
