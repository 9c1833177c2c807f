#pragma once

#include <ferry/detail/config.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

/// Microbenchmark kernels, each of which makes one kind of memory access and nothing else. Every
/// thread stores a checksum or a final position that the host recomputes, which proves that the
/// accesses were made.
namespace ferry::tools::probes {

enum class access_path : unsigned char {
  registers,
  shared,
  constant,
  /// These three read 16 bytes a thread: through a texture, through L1, and bypassing L1.
  texture,
  cached,
  uncached,
  /// These two read 4 bytes a thread, bypassing L1. The second uses random offsets.
  words,
  scattered,
};

inline constexpr unsigned block_threads = 1024;
inline constexpr unsigned reads_per_round = 8;

/// The sizes of the tables that fit on the chip. A round's first read falls in the first half of
/// its table, so that the round's other reads stay in bounds.
inline constexpr std::uint32_t small_table_bytes = 32768;
inline constexpr std::uint32_t constant_table_bytes = 2048;

FERRY_HOST_DEVICE constexpr std::uint32_t hash(std::uint32_t value) {
  value *= 0x9E3779B1U;
  value ^= value >> 15U;
  value *= 0x85EBCA77U;
  return value ^ (value >> 13U);
}

/// The distance in bytes between a round's reads, for the paths where it is a compile-time constant
/// that fits in the load instruction. It is 0 for the others.
FERRY_HOST_DEVICE constexpr std::uint32_t fixed_step(access_path way) {
  if (way == access_path::constant) {
    return constant_table_bytes / 2 / reads_per_round;
  }
  const bool small =
      way == access_path::shared || way == access_path::texture || way == access_path::cached;
  return small ? small_table_bytes / 2 / reads_per_round : 0;
}

/// The byte offsets that the threads read. The word at each offset of a table is `hash(offset)`.
struct read_pattern {
  std::uint32_t thread_stride;
  std::uint32_t round_stride;
  std::uint32_t mask;
  std::uint32_t step = 0;
  std::uint32_t shift = 0;
  std::uint32_t rounds = 1;

  [[nodiscard]] FERRY_HOST_DEVICE std::uint32_t offset(access_path way, std::uint32_t thread,
                                                       std::uint32_t round,
                                                       std::uint32_t read) const {
    const std::uint32_t first = (thread * thread_stride + round * round_stride + shift) & mask;
    const std::uint32_t at = first + read * (fixed_step(way) != 0 ? fixed_step(way) : step);
    return way == access_path::scattered ? hash(at) & mask & ~3U : at;
  }
};

/// The operand of the multiply-adds that measure register reads. It is just below 1, so that the
/// result depends on every operation.
FERRY_HOST_DEVICE constexpr float factor_for(std::uint32_t seed) {
  return 1 - static_cast<float>(seed % 64 + 1) * 0x1p-22F;
}
inline constexpr unsigned operations_per_read = 16;

struct table {
  const std::byte* data = nullptr;
  cudaTextureObject_t texture = 0;
};

struct kernel_output {
  /// The elapsed time, as the first thread measured it.
  long long cycles;
  long long nanoseconds;
  /// The checksum or final position of each thread of the last block.
  std::uint32_t outcome[block_threads];
};

// All run on the legacy stream, and `result` is device memory.

void fill_table(std::byte* data, std::size_t bytes);
void fill_constant_table(bool as_chain);
void launch_reads(access_path way, table source, const read_pattern& where, unsigned blocks,
                  kernel_output* result);

/// In the on-chip chains, each word holds the offset of the next.
FERRY_HOST_DEVICE constexpr std::uint32_t next_in_chain(std::uint32_t offset, std::uint32_t bytes) {
  return (offset + 5 * 128) % bytes;
}

/// Each of a warp's threads makes `hops` dependent accesses, from `thread * thread_stride`.
void chase_on_chip(access_path way, cudaTextureObject_t texture, std::uint32_t thread_stride,
                   std::uint32_t hops, kernel_output* result);

inline constexpr std::uint32_t line_bytes = 128;

/// Stores in each line of `data` the address of line `next[line]`.
void link_lines(std::byte* data, const std::uint32_t* next, std::uint32_t lines);

/// One thread follows those addresses from line `first`, untimed and then timed.
void chase_lines(access_path way, const std::byte* data, std::uint32_t first,
                 std::uint32_t untimed_hops, std::uint32_t hops, kernel_output* result);

}  // namespace ferry::tools::probes
