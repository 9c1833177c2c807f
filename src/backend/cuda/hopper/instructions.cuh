// Hopper's own instructions, one to a function. An address is one in shared memory, unless it is a
// pointer. The PTX manual has their rules, under mbarrier, cp.async.bulk, setmaxnreg and wgmma.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace ferry::detail {

inline constexpr int warpgroup_threads = 128;

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// A phase of the barrier ends after `arrivals` arrivals, and all the bytes that they announced.
__device__ __forceinline__ void init_barrier(std::uint32_t barrier, std::uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Lets bulk copies see the barriers that this thread has initialized.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void arrive(std::uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_and_expect(std::uint32_t barrier, std::uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Waits a short while for the phase of this parity to end. Phases count from 0, and on a new
/// barrier parity 1 has already ended.
__device__ __forceinline__ bool try_wait(std::uint32_t barrier, std::uint32_t parity) {
  std::uint32_t ended = 0;
  asm volatile(
      "{\n"
      ".reg .pred ended;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
      "selp.u32 %0, 1, 0, ended;\n"
      "}"
      : "=r"(ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return ended != 0;
}

__device__ __forceinline__ std::int64_t nanoseconds() {
  std::int64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// Gives up and returns false after ten seconds, so that a fault cannot hang the GPU.
[[nodiscard]] __device__ __forceinline__ bool wait_for_phase(std::uint32_t barrier,
                                                             std::uint32_t parity) {
  if (try_wait(barrier, parity)) {
    return true;
  }
  const std::int64_t deadline = nanoseconds() + 10'000'000'000;
  // The deadline can pass while a debugger has the kernel stopped. So giving up also takes many
  // failed tries, which a healthy wait never has.
  for (std::uint32_t tries = 0; !try_wait(barrier, parity); ++tries) {
    if (nanoseconds() > deadline && tries > 1000) {
      return false;
    }
  }
  return true;
}

/// Starts a copy from global memory, whose bytes count towards `barrier`. Both addresses and the
/// size must be multiples of 16.
__device__ __forceinline__ void start_bulk_copy(std::uint32_t target, const void* source,
                                                std::uint32_t bytes, std::uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(target), "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(barrier)
      : "memory");
}

// A whole warpgroup calls each function below together.

template <int Count>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

/// Takes registers that another warpgroup of the block gives up.
template <int Count>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/// Describes lines of 128 bytes, with the 128-byte swizzle, of which an instruction reads 32 bytes
/// each. `address` is that of the first line, and a multiple of 1024.
__device__ __forceinline__ std::uint64_t matrix_descriptor(std::uint32_t address) {
  // Addresses and offsets count units of 16 bytes. This layout does not use the leading offset.
  constexpr std::uint64_t leading_offset = std::uint64_t{1} << 16U;
  constexpr std::uint64_t eight_lines_stride = std::uint64_t{1024 / 16} << 32U;
  constexpr std::uint64_t swizzle_128_bytes = std::uint64_t{1} << 62U;
  return (address & 0x3FFFFU) / 16 | leading_offset | eight_lines_stride | swizzle_128_bytes;
}

/// The same lines `bytes` further on. The swizzle applies to the final address, so this can also
/// step along the lines.
__device__ __forceinline__ std::uint64_t advanced(std::uint64_t descriptor, int bytes) {
  return descriptor + bytes / 16;
}

/// A thread's share of 64 by 128 sums. Element `4 * i + 2 * j + l` is that of row
/// `16 * warp + lane / 4 + 8 * j` and column `8 * i + 2 * (lane % 4) + l`.
using sum_fragment = float[64];

/// Keeps the compiler from moving its own use of `sums` past this point, since it does not know
/// that `start_mma` goes on writing them.
__device__ __forceinline__ void fence_registers(sum_fragment& sums) {
#pragma unroll
  for (float& each : sums) {
    asm volatile("" : "+f"(each)::"memory");
  }
}

/// Must come between any other use of a fragment and the next `start_mma` on it.
__device__ __forceinline__ void fence_mma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Starts to multiply 64 lines of `a` by 128 lines of `b`, over 16 fp16 values of each.
__device__ __forceinline__ void start_mma(sum_fragment& sums, std::uint64_t a, std::uint64_t b,
                                          bool accumulate) {
  // The last four operands say that neither matrix is negated or transposed.
  asm volatile(
      "{\n"
      ".reg .pred accumulate;\n"
      "setp.ne.b32 accumulate, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "%64, %65, accumulate, 1, 1, 0, 0;\n"
      "}"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]), "+f"(sums[4]), "+f"(sums[5]),
        "+f"(sums[6]), "+f"(sums[7]), "+f"(sums[8]), "+f"(sums[9]), "+f"(sums[10]), "+f"(sums[11]),
        "+f"(sums[12]), "+f"(sums[13]), "+f"(sums[14]), "+f"(sums[15]), "+f"(sums[16]),
        "+f"(sums[17]), "+f"(sums[18]), "+f"(sums[19]), "+f"(sums[20]), "+f"(sums[21]),
        "+f"(sums[22]), "+f"(sums[23]), "+f"(sums[24]), "+f"(sums[25]), "+f"(sums[26]),
        "+f"(sums[27]), "+f"(sums[28]), "+f"(sums[29]), "+f"(sums[30]), "+f"(sums[31]),
        "+f"(sums[32]), "+f"(sums[33]), "+f"(sums[34]), "+f"(sums[35]), "+f"(sums[36]),
        "+f"(sums[37]), "+f"(sums[38]), "+f"(sums[39]), "+f"(sums[40]), "+f"(sums[41]),
        "+f"(sums[42]), "+f"(sums[43]), "+f"(sums[44]), "+f"(sums[45]), "+f"(sums[46]),
        "+f"(sums[47]), "+f"(sums[48]), "+f"(sums[49]), "+f"(sums[50]), "+f"(sums[51]),
        "+f"(sums[52]), "+f"(sums[53]), "+f"(sums[54]), "+f"(sums[55]), "+f"(sums[56]),
        "+f"(sums[57]), "+f"(sums[58]), "+f"(sums[59]), "+f"(sums[60]), "+f"(sums[61]),
        "+f"(sums[62]), "+f"(sums[63])
      : "l"(a), "l"(b), "r"(accumulate ? 1 : 0)
      : "memory");
}

__device__ __forceinline__ void close_mma_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until only the latest `Pending` groups may still be running.
template <int Pending>
__device__ __forceinline__ void wait_for_mma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

}  // namespace ferry::detail
