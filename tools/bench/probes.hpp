#pragma once

#include <ferry/detail/config.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

/// Kernels that each make one kind of access and nothing else. Every thread leaves a sum or a
/// position that the host can work out too, which shows that the accesses were made.
namespace ferry::tools::probes {

enum class path : unsigned char {
  registers,
  shared,
  constant,
  /// These three read 16 bytes a thread: as a texture, through L1, and past it.
  texture,
  cached,
  uncached,
  /// These two read 4 bytes a thread, past L1. The second scatters its offsets.
  words,
  scattered,
};

inline constexpr unsigned block_threads = 1024;
inline constexpr unsigned reads_per_round = 8;

/// The tables that stay on the chip, of which a round's first read lands in the first half.
inline constexpr std::uint32_t small_table_bytes = 32768;
inline constexpr std::uint32_t constant_table_bytes = 2048;

FERRY_HOST_DEVICE constexpr std::uint32_t mixed(std::uint32_t value) {
  value *= 0x9E3779B1U;
  value ^= value >> 15U;
  value *= 0x85EBCA77U;
  return value ^ (value >> 13U);
}

/// The bytes from each read of a round to the next, where the instructions hold it.
FERRY_HOST_DEVICE constexpr std::uint32_t fixed_step(path way) {
  if (way == path::constant) {
    return constant_table_bytes / 2 / reads_per_round;
  }
  const bool small = way == path::shared || way == path::texture || way == path::cached;
  return small ? small_table_bytes / 2 / reads_per_round : 0;
}

/// Where the threads read, in bytes. A table holds `mixed(offset)` at every fourth offset.
struct walk {
  std::uint32_t thread_stride;
  std::uint32_t round_stride;
  std::uint32_t mask;
  std::uint32_t step = 0;
  std::uint32_t shift = 0;
  std::uint32_t rounds = 1;

  [[nodiscard]] FERRY_HOST_DEVICE std::uint32_t offset(path way, std::uint32_t thread,
                                                       std::uint32_t round,
                                                       std::uint32_t read) const {
    const std::uint32_t first = (thread * thread_stride + round * round_stride + shift) & mask;
    const std::uint32_t at = first + read * (fixed_step(way) != 0 ? fixed_step(way) : step);
    return way == path::scattered ? mixed(at) & mask & ~3U : at;
  }
};

/// What registers are read by: multiply-adds whose result depends on every one of them.
FERRY_HOST_DEVICE constexpr float factor_for(std::uint32_t seed) {
  return 1 - static_cast<float>(seed % 64 + 1) * 0x1p-22F;
}
inline constexpr unsigned operations_per_read = 16;

struct table {
  const std::byte* data = nullptr;
  cudaTextureObject_t texture = 0;
};

struct reading {
  /// On the first thread's own clocks.
  long long cycles;
  long long nanoseconds;
  /// Of each thread of the last block.
  std::uint32_t outcome[block_threads];
};

// All run on the legacy stream, and `result` is device memory.

void fill_table(std::byte* data, std::size_t bytes);
void fill_constant_table(bool as_chain);
void stream_through(path way, table source, const walk& where, unsigned blocks, reading* result);

/// In the on-chip chains, each word holds the offset of the next.
FERRY_HOST_DEVICE constexpr std::uint32_t next_in_chain(std::uint32_t offset, std::uint32_t bytes) {
  return (offset + 5 * 128) % bytes;
}

/// Each of a warp's threads makes `hops` dependent accesses, from `thread * thread_stride`.
void chase_on_chip(path way, cudaTextureObject_t texture, std::uint32_t thread_stride,
                   std::uint32_t hops, reading* result);

inline constexpr std::uint32_t line_bytes = 128;

/// Stores in each line of `data` the address of line `next[line]`.
void link_lines(std::byte* data, const std::uint32_t* next, std::uint32_t lines);

/// One thread follows those addresses from line `first`, untimed and then timed.
void chase_lines(path way, const std::byte* data, std::uint32_t first, std::uint32_t untimed_hops,
                 std::uint32_t hops, reading* result);

}  // namespace ferry::tools::probes
