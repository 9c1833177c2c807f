#pragma once

#include "backend/cuda/async_copy.cuh"
#include "backend/cuda/matrix.cuh"

#include <cstdint>

namespace ferry::detail {

/// How a block divides its tile of C. A warp's lanes stand 4 by 8, and each holds `ThreadRows` by
/// `ThreadColumns` sums in registers. `Stages` slices of `Depth` inner steps are in flight.
template <class T, int WarpRows, int WarpColumns, int ThreadRows, int ThreadColumns, int Depth,
          int Stages, int BlocksPerSm>
struct tiling {
  using value = T;
  static constexpr int vector = 16 / sizeof(T);
  static constexpr int lane_rows = 4;
  static constexpr int lane_columns = 8;
  static constexpr int warp_columns = WarpColumns;
  static constexpr int thread_rows = ThreadRows;
  static constexpr int thread_columns = ThreadColumns;
  static constexpr int rows = WarpRows * lane_rows * ThreadRows;
  static constexpr int columns = WarpColumns * lane_columns * ThreadColumns;
  static constexpr int depth = Depth;
  static constexpr int stages = Stages;
  static constexpr int threads = WarpRows * WarpColumns * 32;
  static constexpr int blocks_per_sm = BlocksPerSm;

  // In shared memory each inner step is one line. The padding spreads a transposing store over
  // the banks.
  static constexpr int a_line = rows + vector;
  static constexpr int b_line = columns + vector;
  static constexpr int stage_size = Depth * (a_line + b_line);
  static constexpr int shared_bytes = Stages * stage_size * sizeof(T);
};

template <class T>
struct alignas(16) packed {
  T values[16 / sizeof(T)];
};

/// One thread's share of bringing an operand into shared memory, slice after slice. The operand
/// comes with its inner axis as rows, so A comes transposed.
///
/// `Vectors` needs rows that are contiguous and aligned. Otherwise elements go one by one, with
/// neighbouring threads along whichever axis is closer in memory.
template <class Tiling, int Width, bool Vectors>
class slice_loader {
  using T = typename Tiling::value;
  static constexpr int count = Vectors ? Tiling::vector : 1;
  static constexpr int line = Width + Tiling::vector;
  /// Threads along the inner axis read a whole 32-byte sector of floats.
  static constexpr int band = 8;
  static constexpr int loads_per_band = band * Width / count / Tiling::threads;
  static_assert(loads_per_band > 0 && Tiling::threads % (Width / count) == 0);

 public:
  __device__ slice_loader(const matrix<T>& operand, std::int64_t first_column)
      : along_inner_(!Vectors && llabs(operand.row_stride) < llabs(operand.column_stride)),
        load_stride_(along_inner_ ? column_step * operand.column_stride
                                  : row_step * operand.row_stride),
        band_stride_(band * operand.row_stride) {
    const int column = along_inner_ ? threadIdx.x / band : threadIdx.x % (Width / count) * count;
    const auto columns_left =
        static_cast<int>(min(operand.columns - first_column, std::int64_t{Width})) - column;
    next_ = operand.at(first_row(), first_column + column);
    offset_ = first_row() * line + column;
    within_ = along_inner_ ? (columns_left + column_step - 1) / column_step
              : Vectors    ? min(columns_left, count)
                           : columns_left * loads_per_band;
  }

  /// Rows past `rows_left` become zeros. Columns past the operand's edge are left as they are,
  /// since their sums are never stored.
  __device__ __forceinline__ void load_slice(T* slice, int rows_left) {
    const int offset_step = along_inner_ ? column_step : row_step * line;
    if (rows_left >= Tiling::depth) {
#pragma unroll
      for (int bands = 0; bands < Tiling::depth / band; ++bands, next_ += band_stride_) {
        const T* from = next_;
#pragma unroll
        for (int step = 0; step < loads_per_band; ++step, from += load_stride_) {
          if (has_column(step)) {
            copy_to_shared<count>(slice + offset_ + bands * band * line + step * offset_step, from,
                                  Vectors ? within_ : 1);
          }
        }
      }
      return;
    }
#pragma unroll 1
    for (int load = 0; load < Tiling::depth / band * loads_per_band; ++load) {
      const int bands = load / loads_per_band;
      const int step = load % loads_per_band;
      const bool has_row =
          first_row() + bands * band + (along_inner_ ? 0 : step * row_step) < rows_left;
      copy_to_shared<count>(slice + offset_ + bands * band * line + step * offset_step,
                            next_ + bands * band_stride_ + step * load_stride_,
                            has_row && has_column(step) ? (Vectors ? within_ : 1) : 0);
    }
  }

 private:
  // From one of a thread's loads to the next: one or the other, by `along_inner_`.
  static constexpr int column_step = Tiling::threads / band;
  static constexpr int row_step = Tiling::threads / (Width / count);

  __device__ int first_row() const {
    return along_inner_ ? threadIdx.x % band : threadIdx.x / (Width / count);
  }
  __device__ bool has_column(int step) const { return (Vectors ? 0 : step) < within_; }

  bool along_inner_;
  std::int64_t load_stride_;
  std::int64_t band_stride_;
  const T* next_;
  int offset_;
  /// How much lies inside the operand: elements of each vector, or else loads of each band.
  int within_;
};

/// A thread's values of one inner step: vectors that lie `Lanes` vectors apart.
template <int Lanes, class T, int Count>
__device__ __forceinline__ void read_fragment(T (&fragment)[Count], const T* first) {
  constexpr int vector = 16 / sizeof(T);
#pragma unroll
  for (int group = 0; group < Count / vector; ++group) {
    const auto loaded = *reinterpret_cast<const packed<T>*>(first + group * Lanes * vector);
#pragma unroll
    for (int lane = 0; lane < vector; ++lane) {
      fragment[group * vector + lane] = loaded.values[lane];
    }
  }
}

/// Stores a thread's sums in C, or adds them to it.
template <class Tiling, class T>
__device__ __forceinline__ void store_sums(
    const T (&sums)[Tiling::thread_rows][Tiling::thread_columns], const matrix<T>& c,
    std::int64_t first_row, std::int64_t first_column, bool accumulate, bool c_takes_vectors) {
  constexpr int vector = Tiling::vector;
#pragma unroll
  for (int i = 0; i < Tiling::thread_rows; ++i) {
    const std::int64_t row = first_row + i / vector * Tiling::lane_rows * vector + i % vector;
#pragma unroll
    for (int j = 0; j < Tiling::thread_columns; j += vector) {
      const std::int64_t column = first_column + j * Tiling::lane_columns;
      T* first = c.at(row, column);
      if (c_takes_vectors && c.has(row, column + vector - 1)) {
        packed<T> held = accumulate ? *reinterpret_cast<const packed<T>*>(first) : packed<T>();
#pragma unroll
        for (int lane = 0; lane < vector; ++lane) {
          held.values[lane] += sums[i][j + lane];
        }
        *reinterpret_cast<packed<T>*>(first) = held;
      } else {
#pragma unroll
        for (int lane = 0; lane < vector; ++lane) {
          if (c.has(row, column + lane)) {
            T& element = first[lane * c.column_stride];
            element = sums[i][j + lane] + (accumulate ? element : 0);
          }
        }
      }
    }
  }
}

/// The inner extent must fit in an `int`.
template <class Tiling, bool AVectors, bool BVectors, class T = typename Tiling::value>
__global__ void __launch_bounds__(Tiling::threads, Tiling::blocks_per_sm)
    tuned_matmul(const matrix<T> a_transposed, const matrix<T> b, const matrix<T> c,
                 bool accumulate, bool c_takes_vectors, const int* only_if) {
  if (only_if != nullptr && *only_if == 0) {
    return;
  }
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  T* const shared = reinterpret_cast<T*>(shared_bytes);
  constexpr int b_offset = Tiling::depth * Tiling::a_line;

  // Blocks that run together take a squarish patch of C, and so share their operands in L2.
  constexpr unsigned patch_rows = 16;
  const auto tiles_down = static_cast<unsigned>((c.rows + Tiling::rows - 1) / Tiling::rows);
  const auto tiles_across =
      static_cast<unsigned>((c.columns + Tiling::columns - 1) / Tiling::columns);
  const unsigned patch = blockIdx.x / tiles_across / patch_rows;
  const unsigned within = blockIdx.x - patch * patch_rows * tiles_across;
  const unsigned height = min(patch_rows, tiles_down - patch * patch_rows);
  const std::int64_t tile_row = std::int64_t{patch * patch_rows + within % height} * Tiling::rows;
  const std::int64_t tile_column = std::int64_t{within / height} * Tiling::columns;

  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  // Lanes 2n and 2n + 1 share a column, which halves the cycles of their shared-memory reads.
  const int lane_row = lane / 16 * 2 + lane % 2;
  const int lane_column = lane % 16 / 2;
  const int own_row = warp / Tiling::warp_columns * Tiling::lane_rows * Tiling::thread_rows +
                      lane_row * Tiling::vector;
  const int own_column =
      warp % Tiling::warp_columns * Tiling::lane_columns * Tiling::thread_columns +
      lane_column * Tiling::vector;

  slice_loader<Tiling, Tiling::rows, AVectors> a_loader(a_transposed, tile_row);
  slice_loader<Tiling, Tiling::columns, BVectors> b_loader(b, tile_column);
  auto steps_to_load = static_cast<int>(b.rows);
  const auto load_next = [&](T* stage) {
    if (steps_to_load > 0) {
      a_loader.load_slice(stage, steps_to_load);
      b_loader.load_slice(stage + b_offset, steps_to_load);
    }
    close_copy_group();
    steps_to_load -= Tiling::depth;
  };
#pragma unroll 1
  for (int stage = 0; stage < Tiling::stages - 1; ++stage) {
    load_next(shared + stage * Tiling::stage_size);
  }

  T sums[Tiling::thread_rows][Tiling::thread_columns] = {};

  // While one pair of fragments is multiplied, the next is read.
  T left[2][Tiling::thread_rows];
  T right[2][Tiling::thread_columns];
  int reading = 0;
  int writing = (Tiling::stages - 1) * Tiling::stage_size;
  const auto read_fragments = [&](int step) {
    read_fragment<Tiling::lane_rows>(left[step % 2],
                                     shared + reading + step * Tiling::a_line + own_row);
    read_fragment<Tiling::lane_columns>(
        right[step % 2], shared + reading + b_offset + step * Tiling::b_line + own_column);
  };
  wait_for_copy_groups<Tiling::stages - 2>();
  __syncthreads();
  read_fragments(0);

#pragma unroll 1
  while (steps_to_load > -(Tiling::stages - 1) * Tiling::depth) {
    // Every thread read its last fragments of this stage before the latest barrier.
    load_next(shared + writing);
#pragma unroll
    for (int step = 0; step < Tiling::depth; ++step) {
      if (step == Tiling::depth - 1) {
        wait_for_copy_groups<Tiling::stages - 2>();
        __syncthreads();
        writing = reading;
        reading =
            reading == (Tiling::stages - 1) * Tiling::stage_size ? 0 : reading + Tiling::stage_size;
      }
      read_fragments((step + 1) % Tiling::depth);
#pragma unroll
      for (int i = 0; i < Tiling::thread_rows; ++i) {
#pragma unroll
        for (int turn = 0; turn < Tiling::thread_columns; ++turn) {
          // Back and forth, so that each product shares a register with the one before.
          const int j = i % 2 == 0 ? turn : Tiling::thread_columns - 1 - turn;
          sums[i][j] = fma(left[step % 2][i], right[step % 2][j], sums[i][j]);
        }
      }
    }
  }
  store_sums<Tiling>(sums, c, tile_row + own_row, tile_column + own_column, accumulate,
                     c_takes_vectors);
}

}  // namespace ferry::detail
