#pragma once

#include "plan/tuning.hpp"

#include <cuda.h>

#include <cstddef>
#include <cstdint>

// One description for all of the driver's copy calls, shared by `ferry run` and `ferry trace`.
namespace ferry::tools {

struct copy_side {
  std::byte* data = nullptr;
  std::size_t pitch = 0;
  /// The kind of memory that the caller declared, which may differ from what it is.
  CUmemorytype type = CU_MEMORYTYPE_UNIFIED;
};

struct copy_call {
  copy_side src, dst;
  std::size_t width = 0;
  std::size_t rows = 1;
  /// Whether this is a valid 1D or 2D copy of linear memory. It is false for a CUDA array, a 3D
  /// copy, and any arguments that the driver might refuse.
  bool plain = true;
  bool asynchronous = false;
  CUstream stream = nullptr;

  [[nodiscard]] std::size_t bytes() const noexcept { return width * rows; }
  [[nodiscard]] bool has_gaps() const noexcept {
    return rows > 1 && (src.pitch != width || dst.pitch != width);
  }
  [[nodiscard]] std::size_t span(const copy_side& side) const noexcept {
    return (rows - 1) * side.pitch + width;
  }
};

/// The planner gives smaller copies to the driver, so they are passed on before one is loaded.
inline constexpr std::size_t smallest_accelerated = detail::default_smallest_staged.src;
inline constexpr std::size_t smallest_accelerated_download = detail::default_smallest_staged.dst;

inline std::byte* address_of(CUdeviceptr address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}
inline std::byte* address_of(const void* address) noexcept {
  return static_cast<std::byte*>(const_cast<void*>(address));
}

inline copy_call describe(CUdeviceptr dst, const void* src, std::size_t bytes) noexcept {
  return {{address_of(src), bytes, CU_MEMORYTYPE_HOST},
          {address_of(dst), bytes, CU_MEMORYTYPE_DEVICE},
          bytes};
}

inline copy_call describe(void* dst, CUdeviceptr src, std::size_t bytes) noexcept {
  return {{address_of(src), bytes, CU_MEMORYTYPE_DEVICE},
          {address_of(dst), bytes, CU_MEMORYTYPE_HOST},
          bytes};
}

inline copy_call describe(CUdeviceptr dst, CUdeviceptr src, std::size_t bytes) noexcept {
  return {{address_of(src), bytes}, {address_of(dst), bytes}, bytes};
}

/// Takes a `CUDA_MEMCPY2D` or a `CUDA_MEMCPY3D`.
template <class Request>
copy_call describe(const Request* request) noexcept {
  copy_call call;
  if (request == nullptr) {
    return call;
  }
  const Request& asked = *request;
  call.width = asked.WidthInBytes;
  call.rows = asked.Height;
  const auto side = [&](CUmemorytype type, const void* host, CUdeviceptr device, std::size_t pitch,
                        std::size_t x, std::size_t y) -> copy_side {
    const bool linear =
        type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
    const CUdeviceptr base =
        type == CU_MEMORYTYPE_HOST ? reinterpret_cast<CUdeviceptr>(host) : device;
    call.plain = call.plain && linear && base != 0 && pitch <= INT32_MAX && x <= pitch &&
                 call.width <= pitch - x && y <= INT32_MAX && call.rows <= INT32_MAX;
    return {linear ? address_of(base + y * pitch + x) : nullptr, pitch, type};
  };
  call.src = side(asked.srcMemoryType, asked.srcHost, asked.srcDevice, asked.srcPitch,
                  asked.srcXInBytes, asked.srcY);
  call.dst = side(asked.dstMemoryType, asked.dstHost, asked.dstDevice, asked.dstPitch,
                  asked.dstXInBytes, asked.dstY);
  if constexpr (requires { asked.Depth; }) {
    const auto holds = [&](std::size_t height, std::size_t y) {
      return height == 0 || height >= y + call.rows;
    };
    call.plain = call.plain && asked.Depth == 1 &&
                 (asked.srcZ | asked.dstZ | asked.srcLOD | asked.dstLOD) == 0 &&
                 asked.reserved0 == nullptr && asked.reserved1 == nullptr &&
                 holds(asked.srcHeight, asked.srcY) && holds(asked.dstHeight, asked.dstY);
    call.rows *= asked.Depth;
  }
  return call;
}

inline copy_call queued(copy_call call, CUstream stream) noexcept {
  call.asynchronous = true;
  call.stream = stream;
  return call;
}

copy_call describe(auto dst, auto src, std::size_t bytes, CUstream stream) noexcept {
  return queued(describe(dst, src, bytes), stream);
}

copy_call describe(const auto* request, CUstream stream) noexcept {
  return queued(describe(request), stream);
}

}  // namespace ferry::tools

// Applies X(name, version, per-thread suffix, parameters, arguments...) to each call. A macro,
// because symbols and CUPTI's types are named after them.
// clang-format off
#define FERRY_FOR_EACH_COPY_CALL(X) \
  X(cuMemcpy, , _ptds, (CUdeviceptr dst, CUdeviceptr src, size_t n), dst, src, n) \
  X(cuMemcpyHtoD, _v2, _ptds, (CUdeviceptr dst, const void* src, size_t n), dst, src, n) \
  X(cuMemcpyDtoH, _v2, _ptds, (void* dst, CUdeviceptr src, size_t n), dst, src, n) \
  X(cuMemcpy2D, _v2, _ptds, (const CUDA_MEMCPY2D* all), all) \
  X(cuMemcpy2DUnaligned, _v2, _ptds, (const CUDA_MEMCPY2D* all), all) \
  X(cuMemcpy3D, _v2, _ptds, (const CUDA_MEMCPY3D* all), all) \
  X(cuMemcpyAsync, , _ptsz, (CUdeviceptr dst, CUdeviceptr src, size_t n, CUstream on), dst, src, n, on) \
  X(cuMemcpyHtoDAsync, _v2, _ptsz, (CUdeviceptr dst, const void* src, size_t n, CUstream on), dst, src, n, on) \
  X(cuMemcpyDtoHAsync, _v2, _ptsz, (void* dst, CUdeviceptr src, size_t n, CUstream on), dst, src, n, on) \
  X(cuMemcpy2DAsync, _v2, _ptsz, (const CUDA_MEMCPY2D* all, CUstream on), all, on) \
  X(cuMemcpy3DAsync, _v2, _ptsz, (const CUDA_MEMCPY3D* all, CUstream on), all, on)
// clang-format on
