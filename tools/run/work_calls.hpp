#pragma once

#include <cuda.h>

#include <type_traits>

// The driver calls that must wait for ferry's copies: those that can read or write device memory in
// stream order, or that begin a stream capture. The copies that ferry may take over are listed in
// driver/copy_call.hpp.
//
// Event records, waits and frees touch no memory, so they are not hooked. One that is made during a
// copy behaves as if made before it, which the driver allows too. Stream value writes are not
// hooked either, since the driver itself lets them through during a copy.

// cuda.h defines these names as macros for their `_v2` versions, but both versions are hooked.
#undef cuMemcpyBatchAsync
#undef cuMemcpy3DBatchAsync

// NOLINTBEGIN(readability-identifier-naming): the driver's, which CUDA 12 may not declare
struct CUmemcpyAttributes_st;
struct CUDA_MEMCPY3D_BATCH_OP_st;
struct CUmemDecompressParams_st;
struct CUgraphEdgeData_st;
// NOLINTEND(readability-identifier-naming)

namespace ferry::tools {

/// The stream among the arguments of any of these calls, or of a copy. Null if there is none.
CUstream stream_among(auto... arguments) noexcept {
  CUstream found = nullptr;
  const auto look_at = [&]<class Argument>([[maybe_unused]] Argument argument) {
    if constexpr (std::is_same_v<Argument, CUstream>) {
      found = argument;
    } else if constexpr (std::is_same_v<Argument, const CUlaunchConfig*>) {
      found = argument == nullptr ? nullptr : argument->hStream;
    }
  };
  (look_at(arguments), ...);
  return found;
}

}  // namespace ferry::tools

// Applies X(first CUDA version, name, version, per-thread suffix, parameters, arguments...) to each
// call. Of two with one name, the newer comes first.
// clang-format off
#define FERRY_FOR_EACH_WORK_CALL(X) \
  X(4000, cuLaunchKernel, , _ptsz, (CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream on, void** args, void** extra), f, gx, gy, gz, bx, by, bz, shared, on, args, extra) \
  X(9000, cuLaunchCooperativeKernel, , _ptsz, (CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream on, void** args), f, gx, gy, gz, bx, by, bz, shared, on, args) \
  X(11060, cuLaunchKernelEx, , _ptsz, (const CUlaunchConfig* how, CUfunction f, void** args, void** extra), how, f, args, extra) \
  X(10000, cuGraphLaunch, , _ptsz, (CUgraphExec graph, CUstream on), graph, on) \
  X(10000, cuLaunchHostFunc, , _ptsz, (CUstream on, CUhostFn f, void* data), on, f, data) \
  X(5000, cuStreamAddCallback, , _ptsz, (CUstream on, CUstreamCallback f, void* data, unsigned flags), on, f, data, flags) \
  X(10010, cuStreamBeginCapture, _v2, _ptsz, (CUstream on, CUstreamCaptureMode mode), on, mode) \
  X(12030, cuStreamBeginCaptureToGraph, , _ptsz, (CUstream on, CUgraph graph, const CUgraphNode* after, const CUgraphEdgeData_st* edges, size_t n, CUstreamCaptureMode mode), on, graph, after, edges, n, mode) \
  FERRY_MEMSET_CALLS(X, 8, unsigned char) \
  FERRY_MEMSET_CALLS(X, 16, unsigned short) \
  FERRY_MEMSET_CALLS(X, 32, unsigned) \
  X(3020, cuMemcpyDtoD, _v2, _ptds, (CUdeviceptr dst, CUdeviceptr src, size_t n), dst, src, n) \
  X(3020, cuMemcpyDtoDAsync, _v2, _ptsz, (CUdeviceptr dst, CUdeviceptr src, size_t n, CUstream on), dst, src, n, on) \
  X(3020, cuMemcpyAtoD, _v2, _ptds, (CUdeviceptr dst, CUarray src, size_t at, size_t n), dst, src, at, n) \
  X(3020, cuMemcpyDtoA, _v2, _ptds, (CUarray dst, size_t at, CUdeviceptr src, size_t n), dst, at, src, n) \
  X(3020, cuMemcpyAtoA, _v2, _ptds, (CUarray dst, size_t to, CUarray src, size_t from, size_t n), dst, to, src, from, n) \
  X(3020, cuMemcpyHtoA, _v2, _ptds, (CUarray dst, size_t at, const void* src, size_t n), dst, at, src, n) \
  X(3020, cuMemcpyAtoH, _v2, _ptds, (void* dst, CUarray src, size_t at, size_t n), dst, src, at, n) \
  X(3020, cuMemcpyHtoAAsync, _v2, _ptsz, (CUarray dst, size_t at, const void* src, size_t n, CUstream on), dst, at, src, n, on) \
  X(3020, cuMemcpyAtoHAsync, _v2, _ptsz, (void* dst, CUarray src, size_t at, size_t n, CUstream on), dst, src, at, n, on) \
  X(4000, cuMemcpyPeer, , _ptds, (CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t n), dst, to, src, from, n) \
  X(4000, cuMemcpyPeerAsync, , _ptsz, (CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t n, CUstream on), dst, to, src, from, n, on) \
  X(4000, cuMemcpy3DPeer, , _ptds, (const CUDA_MEMCPY3D_PEER* all), all) \
  X(4000, cuMemcpy3DPeerAsync, , _ptsz, (const CUDA_MEMCPY3D_PEER* all, CUstream on), all, on) \
  X(13000, cuMemcpyBatchAsync, _v2, _ptsz, (CUdeviceptr* dsts, CUdeviceptr* srcs, size_t* sizes, size_t n, CUmemcpyAttributes_st* hints, size_t* starts, size_t kinds, CUstream on), dsts, srcs, sizes, n, hints, starts, kinds, on) \
  X(12080, cuMemcpyBatchAsync, , _ptsz, (CUdeviceptr* dsts, CUdeviceptr* srcs, size_t* sizes, size_t n, CUmemcpyAttributes_st* hints, size_t* starts, size_t kinds, size_t* failed, CUstream on), dsts, srcs, sizes, n, hints, starts, kinds, failed, on) \
  X(13000, cuMemcpy3DBatchAsync, _v2, _ptsz, (size_t n, CUDA_MEMCPY3D_BATCH_OP_st* all, unsigned long long flags, CUstream on), n, all, flags, on) \
  X(12080, cuMemcpy3DBatchAsync, , _ptsz, (size_t n, CUDA_MEMCPY3D_BATCH_OP_st* all, size_t* failed, unsigned long long flags, CUstream on), n, all, failed, flags, on) \
  X(12060, cuMemBatchDecompressAsync, , _ptsz, (CUmemDecompressParams_st* all, size_t n, unsigned flags, size_t* failed, CUstream on), all, n, flags, failed, on)

#define FERRY_MEMSET_CALLS(X, bits, type) \
  X(3020, cuMemsetD##bits, _v2, _ptds, (CUdeviceptr dst, type value, size_t n), dst, value, n) \
  X(3020, cuMemsetD##bits##Async, , _ptsz, (CUdeviceptr dst, type value, size_t n, CUstream on), dst, value, n, on) \
  X(3020, cuMemsetD2D##bits, _v2, _ptds, (CUdeviceptr dst, size_t pitch, type value, size_t width, size_t rows), dst, pitch, value, width, rows) \
  X(3020, cuMemsetD2D##bits##Async, , _ptsz, (CUdeviceptr dst, size_t pitch, type value, size_t width, size_t rows, CUstream on), dst, pitch, value, width, rows, on)
// clang-format on
