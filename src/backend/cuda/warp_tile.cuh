#pragma once

#include "codec/prefix_code.hpp"

#include <cuda_runtime.h>

// What the encoder and the decoder share. A warp has a tile, and each lane has one of its streams.
namespace ferry::detail {

inline constexpr unsigned all_lanes = ~0U;
inline constexpr unsigned tiles_per_block = 4;
inline constexpr unsigned threads_per_tile_block = tiles_per_block * streams_per_tile;

/// The jobs of one launch. They travel in its arguments, so that a graph can replay it.
template <class Job>
struct job_table {
  /// With this many, the arguments stay within 4 KiB.
  static constexpr unsigned capacity = 64;

  /// The job that has a tile of the launch.
  [[nodiscard]] __device__ unsigned job_of(unsigned tile) const {
    unsigned found = 0;
    for (unsigned step = capacity / 2; step != 0; step /= 2) {
      found += found + step < count && first_tile[found + step] <= tile ? step : 0;
    }
    return found;
  }

  [[nodiscard]] unsigned blocks() const { return (tiles + tiles_per_block - 1) / tiles_per_block; }

  Job jobs[capacity];
  unsigned first_tile[capacity];
  unsigned count;
  unsigned tiles;
};

/// Calls `use(const job_table<Job>&)` for as few tables as hold the jobs.
template <class Job, class TilesOf, class Use>
void for_each_table(std::span<const Job> jobs, TilesOf&& tiles_of, Use&& use) {
  job_table<Job> table{};
  for (const Job& job : jobs) {
    table.jobs[table.count] = job;
    table.first_tile[table.count] = table.tiles;
    table.tiles += static_cast<unsigned>(tiles_of(job));
    if (++table.count == table.capacity || &job == &jobs.back()) {
      use(table);
      table.count = table.tiles = 0;
    }
  }
}

__device__ inline unsigned lane_index() { return threadIdx.x % streams_per_tile; }
__device__ inline unsigned warp_index() { return threadIdx.x / streams_per_tile; }
__device__ inline unsigned tile_index() { return blockIdx.x * tiles_per_block + warp_index(); }

/// Where this lane's stream starts, and the words in all the streams.
struct stream_start {
  __device__ explicit stream_start(unsigned own_words) {
    unsigned end = own_words;
    for (unsigned step = 1; step < streams_per_tile; step *= 2) {
      const unsigned below = __shfl_up_sync(all_lanes, end, step);
      end += lane_index() >= step ? below : 0;
    }
    word = end - own_words;
    total = __shfl_sync(all_lanes, end, streams_per_tile - 1);
  }

  unsigned word;
  unsigned total;
};

/// One group of values of `Width` bytes each, in registers. Once it is `split`, words `2n` and
/// `2n + 1` hold the group's part of plane `n`, and the last two words hold the top bytes.
template <unsigned Width>
struct value_group {
  static constexpr unsigned bytes = Width * values_per_group;
  static constexpr unsigned word_count = bytes / 4;
  static constexpr unsigned alignment = Width == 1 ? 8 : 16;

  /// Group `index` of `size` bytes at `values`, filled up with zeros.
  [[nodiscard]] __device__ static value_group load(const std::byte* values, unsigned index,
                                                   unsigned size) {
    value_group group{};
    const unsigned first = index * bytes;
    if (first + bytes <= size && reinterpret_cast<std::uintptr_t>(values) % alignment == 0) {
      group.load_aligned(values + first);
      return group;
    }
#pragma unroll
    for (unsigned at = 0; at < bytes; ++at) {
      const unsigned byte = first + at < size ? static_cast<unsigned>(values[first + at]) : 0;
      group.words[at / 4] |= byte << (at % 4 * 8);
    }
    return group;
  }

  /// Stores those bytes of group `index` that lie from `begin` up to `end`. `dst` gets byte
  /// `begin`.
  __device__ void store(std::byte* dst, unsigned index, unsigned begin, unsigned end) const {
    const unsigned first = index * bytes;
    const bool aligned = (reinterpret_cast<std::uintptr_t>(dst) - begin) % alignment == 0;
    if (aligned && first >= begin && first + bytes <= end) {
      store_aligned(dst + (first - begin));
      return;
    }
#pragma unroll
    for (unsigned at = 0; at < bytes; ++at) {
      if (first + at >= begin && first + at < end) {
        dst[first + at - begin] = static_cast<std::byte>(words[at / 4] >> (at % 4 * 8) & 255U);
      }
    }
  }

  __device__ void load_aligned(const std::byte* from) {
#pragma unroll
    for (unsigned at = 0; at < word_count; at += alignment / 4) {
      if constexpr (Width == 1) {
        set_plane(0, *reinterpret_cast<const uint2*>(from));
      } else {
        const uint4 four = reinterpret_cast<const uint4*>(from)[at / 4];
        set_plane(at / 2, {four.x, four.y});
        set_plane(at / 2 + 1, {four.z, four.w});
      }
    }
  }

  __device__ void store_aligned(std::byte* to) const {
#pragma unroll
    for (unsigned at = 0; at < word_count; at += alignment / 4) {
      if constexpr (Width == 1) {
        *reinterpret_cast<uint2*>(to) = plane(0);
      } else {
        reinterpret_cast<uint4*>(to)[at / 4] =
            uint4{words[at], words[at + 1], words[at + 2], words[at + 3]};
      }
    }
  }

  /// Rotates each value, and sorts the bytes into planes.
  __device__ void split() {
#pragma unroll
    for (unsigned& word : words) {
      word = (word << 1U & ~low_bits) | (word >> top_bit & low_bits);
    }
    // Each round moves the even bytes to the first half, and the odd ones to the second.
#pragma unroll
    for (unsigned round = 1; round < Width; round *= 2) {
      const value_group old = *this;
#pragma unroll
      for (unsigned at = 0; at < Width; ++at) {
        words[at] = __byte_perm(old.words[2 * at], old.words[2 * at + 1], 0x6420);
        words[Width + at] = __byte_perm(old.words[2 * at], old.words[2 * at + 1], 0x7531);
      }
    }
  }

  /// Undoes `split`.
  __device__ void join() {
#pragma unroll
    for (unsigned round = 1; round < Width; round *= 2) {
      const value_group old = *this;
#pragma unroll
      for (unsigned at = 0; at < Width; ++at) {
        words[2 * at] = __byte_perm(old.words[at], old.words[Width + at], 0x5140);
        words[2 * at + 1] = __byte_perm(old.words[at], old.words[Width + at], 0x7362);
      }
    }
#pragma unroll
    for (unsigned& word : words) {
      word = (word & ~low_bits) >> 1U | (word & low_bits) << top_bit;
    }
  }

  [[nodiscard]] __device__ uint2 plane(unsigned index) const {
    return {words[2 * index], words[2 * index + 1]};
  }
  __device__ void set_plane(unsigned index, uint2 part) {
    words[2 * index] = part.x;
    words[2 * index + 1] = part.y;
  }
  [[nodiscard]] __device__ unsigned top_byte(unsigned value) const {
    return words[word_count - 2 + value / 4] >> (value % 4 * 8) & 255U;
  }

  unsigned words[word_count];

 private:
  /// The lowest bit of each value in a word.
  static constexpr unsigned low_bits = Width == 1 ? 0x01010101U : Width == 2 ? 0x00010001U : 1U;
  static constexpr unsigned top_bit = 8 * Width - 1;
};

/// What moves a tile that is stored as it is.
using uncoded_group = value_group<2>;

/// Calls `use(value_group<Width>{})` with the width of the format's values.
template <class Use>
__device__ void with_group_type(tile_format format, Use&& use) {
  switch (format.value_bytes) {
    case 1: use(value_group<1>{}); break;
    case 2: use(value_group<2>{}); break;
    default: use(value_group<4>{}); break;
  }
}

}  // namespace ferry::detail
