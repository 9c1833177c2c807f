// Multiplies split operands on Hopper's tensor cores.
//
// A thread block computes 128 by 128 elements of C. One thread, the producer, copies blocks of A
// and B into a ring of stages in shared memory. Two warpgroups, the consumers, multiply them, and
// each holds the sums of 64 rows.
#include "backend/cuda/hopper/instructions.cuh"
#include "backend/cuda/hopper/split.cuh"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/launch.cuh"

namespace ferry::detail {
namespace {

constexpr int consumers = 2;
constexpr int consumer_rows = split_block_lines / consumers;
constexpr int consumer_warps = consumers * warpgroup_threads / 32;
constexpr int tensor_threads = (1 + consumers) * warpgroup_threads;

// Every thread starts with 168 registers, which cannot hold a consumer's three fragments.
constexpr int producer_registers = 40;
constexpr int consumer_registers = 232;
static_assert(producer_registers + consumers * consumer_registers == (1 + consumers) * 168);

/// Shared memory: the stages, each a block of A and then one of B, and two barriers for each.
class stage_ring {
 public:
  static constexpr int stages = 3;
  static constexpr int stage_bytes = 2 * split_block_bytes;
  /// The swizzle works on the bits of the address, and repeats after this many bytes.
  static constexpr std::uint32_t alignment = 1024;
  static constexpr int barrier_bytes = 8;
  static constexpr int bytes = alignment + stages * (stage_bytes + 2 * barrier_bytes);

  __device__ explicit stage_ring(const void* memory)
      : base_((shared_address(memory) + alignment - 1) / alignment * alignment) {}

  __device__ std::uint32_t a_block() const { return base_ + stage_ * stage_bytes; }
  __device__ std::uint32_t b_block() const { return a_block() + split_block_bytes; }
  /// A phase ends when both blocks have arrived.
  __device__ std::uint32_t filled() const {
    return base_ + stages * stage_bytes + stage_ * 2 * barrier_bytes;
  }
  /// A phase ends when every consumer warp has read them.
  __device__ std::uint32_t emptied() const { return filled() + barrier_bytes; }
  /// Each lap of the ring is one phase of each barrier.
  __device__ std::uint32_t lap_parity() const { return lap_parity_; }

  __device__ void advance() {
    if (++stage_ == stages) {
      stage_ = 0;
      lap_parity_ ^= 1U;
    }
  }

 private:
  std::uint32_t base_;
  std::uint32_t stage_ = 0;
  std::uint32_t lap_parity_ = 0;
};

__device__ __forceinline__ void init_barriers(stage_ring ring) {
  for (int stage = 0; stage < stage_ring::stages; ++stage, ring.advance()) {
    init_barrier(ring.filled(), 1);
    init_barrier(ring.emptied(), consumer_warps);
  }
  publish_barriers();
}

struct tile_index {
  unsigned down;
  unsigned across;
};

/// Blocks that run together take a squarish patch of C, and so share their operands in L2.
__device__ __forceinline__ tile_index own_tile(const split_workspace& layout) {
  constexpr unsigned patch_rows = 12;
  const unsigned patch_tiles = patch_rows * static_cast<unsigned>(layout.tiles_across);
  const unsigned first_row = blockIdx.x / patch_tiles * patch_rows;
  const unsigned within = blockIdx.x % patch_tiles;
  const unsigned height = min(patch_rows, static_cast<unsigned>(layout.tiles_down) - first_row);
  return {first_row + within % height, within / height};
}

/// Returns false if a wait gave up.
__device__ __forceinline__ bool produce(stage_ring ring, const split_product& split,
                                        tile_index tile) {
  const std::byte* a = split.a.blocks + tile.down * split.layout.slices * split_block_bytes;
  const std::byte* b = split.b.blocks + tile.across * split.layout.slices * split_block_bytes;
#pragma unroll 1
  for (auto left = static_cast<int>(split.layout.slices); left > 0; --left, ring.advance()) {
    // This waits for the lap before, and so passes at once in the first lap.
    if (!wait_for_phase(ring.emptied(), ring.lap_parity() ^ 1U)) {
      return false;
    }
    arrive_and_expect(ring.filled(), stage_ring::stage_bytes);
    start_bulk_copy(ring.a_block(), a, split_block_bytes, ring.filled());
    start_bulk_copy(ring.b_block(), b, split_block_bytes, ring.filled());
    a += split_block_bytes;
    b += split_block_bytes;
  }
  return true;
}

/// Adds one stage's products to the sums. `a` and `b` describe the high parts.
///
/// The corrections count 2048 times less than the rest, so their truncation does no harm, and they
/// stay in the tensor cores' accumulator. They run while the threads add up the high parts.
__device__ __forceinline__ void multiply_stage(std::uint64_t a, std::uint64_t b,
                                               sum_fragment& total, sum_fragment& partial,
                                               sum_fragment& correction) {
  const auto high = [](std::uint64_t block, int inner) {
    return advanced(block, inner * int{sizeof(__half)});
  };
  const auto low = [&](std::uint64_t block, int inner) {
    return advanced(high(block, inner), split_part_bytes);
  };
  fence_registers(correction);
#pragma unroll
  for (int first = 0; first < split_block_depth; first += partial_sum_depth) {
    fence_registers(partial);
    fence_mma();
#pragma unroll
    for (int inner = first; inner < first + partial_sum_depth; inner += mma_depth) {
      start_mma(partial, high(a, inner), high(b, inner), inner > first);
    }
    close_mma_group();
#pragma unroll
    for (int inner = first; inner < first + partial_sum_depth; inner += mma_depth) {
      start_mma(correction, low(a, inner), high(b, inner), true);
      start_mma(correction, high(a, inner), low(b, inner), true);
    }
    close_mma_group();
    wait_for_mma_groups<1>();
    fence_registers(partial);
#pragma unroll
    for (int index = 0; index < 64; ++index) {
      total[index] += partial[index];
    }
    fence_registers(total);
  }
  wait_for_mma_groups<0>();
  fence_registers(correction);
}

/// Calls `visit(index, row, column)` for every `Step`th element of a fragment. Rows and columns
/// count from those of its first element.
template <int Step, class Visit>
__device__ __forceinline__ void for_each_sum(Visit visit) {
#pragma unroll
  for (int index = 0; index < 64; index += Step) {
    visit(index, index / 2 % 2 * 8, index / 4 * 8 + index % 2);
  }
}

/// Stores a thread's sums in C, or adds them to it. All loads come before the first store, since
/// the compiler could not move one past a store, and each would wait for memory in turn.
__device__ __forceinline__ void store_fragment(sum_fragment& sums, const matrix<float>& c,
                                               std::int64_t first_row, std::int64_t first_column,
                                               bool accumulate) {
  constexpr std::int64_t side = split_block_lines;
  const auto rows_left = static_cast<int>(min(c.rows - first_row, side));
  const auto columns_left = static_cast<int>(min(c.columns - first_column, side));
  const auto inside = [&](int row, int column) { return row < rows_left && column < columns_left; };
  float* const first = c.at(first_row, first_column);
  const bool takes_pairs = c.column_stride == 1 && c.row_stride % 2 == 0 &&
                           reinterpret_cast<std::uintptr_t>(first) % sizeof(float2) == 0;
  constexpr int last_row = 8;
  constexpr int last_column = 121;
  if (takes_pairs && inside(last_row, last_column)) {
    const auto pair = [&](int row, int column) -> float2& {
      return *reinterpret_cast<float2*>(first + row * c.row_stride + column);
    };
    if (accumulate) {
      for_each_sum<2>([&](int index, int row, int column) {
        const float2 held = pair(row, column);
        sums[index] += held.x;
        sums[index + 1] += held.y;
      });
    }
    for_each_sum<2>([&](int index, int row, int column) {
      pair(row, column) = {sums[index], sums[index + 1]};
    });
    return;
  }
  const auto element = [&](int row, int column) -> float& {
    return first[row * c.row_stride + column * c.column_stride];
  };
  if (accumulate) {
    for_each_sum<1>([&](int index, int row, int column) {
      sums[index] += inside(row, column) ? element(row, column) : 0;
    });
  }
  for_each_sum<1>([&](int index, int row, int column) {
    if (inside(row, column)) {
      element(row, column) = sums[index];
    }
  });
}

__device__ __forceinline__ float inverse_scale(const line_summary& line) {
  return power_of_two(-scale_exponent(line.largest));
}

/// Returns false if a wait gave up.
__device__ __forceinline__ bool consume(stage_ring ring, const split_product& split,
                                        tile_index tile, int consumer, const matrix<float>& c,
                                        bool accumulate) {
  const int warp = threadIdx.x % warpgroup_threads / 32;
  const int lane = threadIdx.x % 32;
  sum_fragment total = {};
  sum_fragment partial = {};
  sum_fragment correction = {};
#pragma unroll 1
  for (auto left = static_cast<int>(split.layout.slices); left > 0; --left, ring.advance()) {
    // The vote also brings the warp together again, as wgmma needs.
    if (!__all_sync(whole_warp, wait_for_phase(ring.filled(), ring.lap_parity()))) {
      return false;
    }
    multiply_stage(matrix_descriptor(ring.a_block() + consumer * consumer_rows * split_line_bytes),
                   matrix_descriptor(ring.b_block()), total, partial, correction);
    if (lane == 0) {
      arrive(ring.emptied());
    }
  }
  const std::int64_t first_row =
      std::int64_t{tile.down} * split_block_lines + consumer * consumer_rows + warp * 16 + lane / 4;
  const std::int64_t first_column = std::int64_t{tile.across} * split_block_lines + lane % 4 * 2;
  const line_summary* rows = split.a.summaries + first_row;
  const line_summary* columns = split.b.summaries + first_column;
  for_each_sum<1>([&](int index, int row, int column) {
    total[index] = join_sums(total[index], correction[index],
                             inverse_scale(rows[row]) * inverse_scale(columns[column]));
  });
  store_fragment(total, c, first_row, first_column, accumulate);
  return true;
}

__global__ void __launch_bounds__(tensor_threads, 1)
    tensor_matmul(const split_product split, const matrix<float> c, bool accumulate) {
  extern __shared__ __align__(16) unsigned char ring_memory[];
  if (*split.refused != 0) {
    return;
  }
  const stage_ring ring(ring_memory);
  if (threadIdx.x == 0) {
    init_barriers(ring);
  }
  __syncthreads();
  const tile_index tile = own_tile(split.layout);
  // The shuffle tells the compiler that the whole warp has one value, and so takes one branch.
  const int warpgroup = __shfl_sync(whole_warp, threadIdx.x / warpgroup_threads, 0);
  bool finished = true;
  if (warpgroup == 0) {
    shrink_registers_to<producer_registers>();
    if (threadIdx.x == 0) {
      finished = produce(ring, split, tile);
    }
  } else {
    grow_registers_to<consumer_registers>();
    finished = consume(ring, split, tile, warpgroup - 1, c, accumulate);
  }
  // The waits cannot trap by themselves: ptxas allows only the first 168 registers at a trap, and
  // would spill the sums in the main loop.
  if (!finished) {
    __trap();
  }
}

}  // namespace

void launch_tensor_matmul(const matrix_product& product, int multiprocessors, cudaStream_t stream) {
  {
    // The attribute belongs to the context, and setting it costs little beside such a product.
    const relaxed_capture relaxed;
    require(cudaFuncSetAttribute(reinterpret_cast<const void*>(tensor_matmul),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, stage_ring::bytes),
            "cudaFuncSetAttribute");
  }
  launch_split(product, stream);
  // Both kernels are queued, and one of them ends at once, so the host need not wait to choose.
  const split_product split(product);
  launch(tensor_matmul, static_cast<unsigned>(split.layout.tiles_down * split.layout.tiles_across),
         tensor_threads, stage_ring::bytes, stream, split, {product.c, product.m, product.n},
         product.accumulate);
  launch_tuned_matmul(product, multiprocessors, stream, split.refused);
}

}  // namespace ferry::detail
