#include "backend/cuda/launch.cuh"
#include "bench/probes.hpp"

#include <vector>

namespace ferry::tools::probes {
namespace {

using std::uint32_t;

__constant__ uint32_t constant_table[constant_table_bytes / 4];

class stopwatch {
 public:
  __device__ stopwatch() {
    nanoseconds_ = global_time();
    cycles_ = clock64();
  }

  __device__ void stop(uint32_t outcome, kernel_output* result) const {
    // The store needs the last access, and so keeps the clocks from being read before it.
    if (blockIdx.x == gridDim.x - 1) {
      *static_cast<volatile uint32_t*>(&result->outcome[threadIdx.x]) = outcome;
    }
    // This condition is never true. It stops the compiler from moving all the work into the branch
    // above.
    if (outcome == 0x7FC0DEADU && cycles_ == -1) {
      result->cycles = 0;
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      result->cycles = clock64() - cycles_;
      result->nanoseconds = global_time() - nanoseconds_;
    }
  }

 private:
  __device__ static long long global_time() {
    long long now = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  long long nanoseconds_ = 0;
  long long cycles_ = 0;
};

__device__ uint32_t sum_of(uint4 words) { return words.x + words.y + words.z + words.w; }

__device__ uint32_t word_at(const uint32_t* words, uint32_t offset) {
  return *reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(words) + offset);
}

/// Every thread of the block must call it.
template <class Word>
__device__ const uint32_t* shared_table(Word word) {
  __shared__ uint32_t words[small_table_bytes / 4];
  for (uint32_t at = threadIdx.x; at < small_table_bytes / 4; at += blockDim.x) {
    words[at] = word(4 * at);
  }
  __syncthreads();
  return words;
}

template <access_path Way>
__global__ void __launch_bounds__(block_threads)
    read_table(table source, read_pattern where, kernel_output* result) {
  [[maybe_unused]] const uint32_t* words = nullptr;
  if constexpr (Way == access_path::shared) {
    words = shared_table([](uint32_t offset) { return hash(offset); });
  }
  const uint32_t thread = blockIdx.x * block_threads + threadIdx.x;
  const stopwatch watch;
  uint32_t sum = 0;
#pragma unroll 1
  for (uint32_t round = 0; round < where.rounds; ++round) {
#pragma unroll
    for (uint32_t read = 0; read < reads_per_round; ++read) {
      const uint32_t offset = where.offset(Way, thread, round, read);
      if constexpr (Way == access_path::shared) {
        sum += word_at(words, offset);
      } else if constexpr (Way == access_path::constant) {
        sum += word_at(constant_table, offset);
      } else if constexpr (Way == access_path::texture) {
        sum += sum_of(tex1Dfetch<uint4>(source.texture, static_cast<int>(offset / 16)));
      } else if constexpr (Way == access_path::cached) {
        sum += sum_of(__ldca(reinterpret_cast<const uint4*>(source.data + offset)));
      } else if constexpr (Way == access_path::uncached) {
        sum += sum_of(__ldcg(reinterpret_cast<const uint4*>(source.data + offset)));
      } else {
        sum += __ldcg(reinterpret_cast<const uint32_t*>(source.data + offset));
      }
    }
  }
  watch.stop(sum, result);
}

/// With one chain, each operation depends on the last, which measures latency. Several independent
/// chains keep the arithmetic units busy, which measures throughput.
template <unsigned Chains>
__global__ void __launch_bounds__(block_threads)
    multiply_add(uint32_t rounds, kernel_output* result) {
  const float factor = factor_for(threadIdx.x);
  float values[Chains];
#pragma unroll
  for (unsigned chain = 0; chain < Chains; ++chain) {
    values[chain] = static_cast<float>(chain);
  }
  const stopwatch watch;
#pragma unroll 1
  for (uint32_t round = 0; round < rounds; ++round) {
#pragma unroll
    for (unsigned iteration = 0; iteration < reads_per_round * operations_per_read; ++iteration) {
      values[iteration % Chains] = fmaf(values[iteration % Chains], factor, factor);
    }
  }
  uint32_t sum = 0;
#pragma unroll
  for (const float value : values) {
    sum += __float_as_uint(value);
  }
  watch.stop(sum, result);
}

template <access_path Way>
__global__ void chase(cudaTextureObject_t texture, uint32_t thread_stride, uint32_t hops,
                      kernel_output* result) {
  [[maybe_unused]] const uint32_t* words = nullptr;
  if constexpr (Way == access_path::shared) {
    words = shared_table([](uint32_t offset) { return next_in_chain(offset, small_table_bytes); });
  }
  uint32_t at = threadIdx.x * thread_stride;
  const stopwatch watch;
#pragma unroll 32
  for (uint32_t hop = 0; hop < hops; ++hop) {
    if constexpr (Way == access_path::shared) {
      at = word_at(words, at);
    } else if constexpr (Way == access_path::constant) {
      at = word_at(constant_table, at);
    } else {
      at = tex1Dfetch<uint32_t>(texture, static_cast<int>(at));
    }
  }
  watch.stop(at, result);
}

template <access_path Way>
__global__ void chase_addresses(const std::byte* data, uint32_t first, uint32_t untimed_hops,
                                uint32_t hops, kernel_output* result) {
  using address = unsigned long long;
  const auto origin = reinterpret_cast<address>(data);
  address at = origin + address{first} * line_bytes;
  const auto follow = [&](uint32_t count) {
#pragma unroll 8
    for (uint32_t hop = 0; hop < count; ++hop) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the loads come for integers alone
      const auto* line = reinterpret_cast<const address*>(at);
      at = Way == access_path::cached ? __ldca(line) : __ldcg(line);
    }
  };
  follow(untimed_hops);
  const stopwatch watch;
  follow(hops);
  watch.stop(static_cast<uint32_t>((at - origin) / line_bytes), result);
}

__global__ void fill_words(uint32_t* words, std::size_t count) {
  if (const std::size_t at = std::size_t{blockIdx.x} * block_threads + threadIdx.x; at < count) {
    words[at] = hash(static_cast<uint32_t>(4 * at));
  }
}

__global__ void store_links(std::byte* data, const uint32_t* next, uint32_t lines) {
  if (const std::size_t line = blockIdx.x * block_threads + threadIdx.x; line < lines) {
    *reinterpret_cast<std::byte**>(data + line * line_bytes) =
        data + std::size_t{next[line]} * line_bytes;
  }
}

template <class... Params>
void launch(void (*kernel)(Params...), std::size_t blocks, unsigned threads,
            const std::type_identity_t<Params>&... params) {
  detail::launch(kernel, static_cast<unsigned>(blocks), threads, 0, cudaStreamLegacy, params...);
}

}  // namespace

void fill_table(std::byte* data, std::size_t bytes) {
  launch(fill_words, bytes / 4 / block_threads + 1, block_threads,
         reinterpret_cast<uint32_t*>(data), bytes / 4);
}

void fill_constant_table(bool as_chain) {
  std::vector<uint32_t> words;
  for (uint32_t offset = 0; offset < constant_table_bytes; offset += 4) {
    words.push_back(as_chain ? next_in_chain(offset, constant_table_bytes / 2) : hash(offset));
  }
  detail::require(cudaMemcpyToSymbol(constant_table, words.data(), constant_table_bytes),
                  "cudaMemcpyToSymbol");
}

void launch_reads(access_path way, table source, const read_pattern& where, unsigned blocks,
                  kernel_output* result) {
  const auto run = [&](auto* kernel) {
    launch(kernel, blocks, block_threads, source, where, result);
  };
  switch (way) {
    case access_path::registers:
      launch(multiply_add<reads_per_round>, blocks, block_threads, where.rounds, result);
      break;
    case access_path::shared: run(read_table<access_path::shared>); break;
    case access_path::constant: run(read_table<access_path::constant>); break;
    case access_path::texture: run(read_table<access_path::texture>); break;
    case access_path::cached: run(read_table<access_path::cached>); break;
    case access_path::uncached: run(read_table<access_path::uncached>); break;
    case access_path::words: run(read_table<access_path::words>); break;
    case access_path::scattered: run(read_table<access_path::scattered>); break;
  }
}

void chase_on_chip(access_path way, cudaTextureObject_t texture, uint32_t thread_stride,
                   uint32_t hops, kernel_output* result) {
  constexpr unsigned warp = 32;
  if (way == access_path::registers) {
    launch(multiply_add<1>, 1, warp, hops / (reads_per_round * operations_per_read), result);
  } else if (way == access_path::texture) {
    launch(chase<access_path::texture>, 1, warp, texture, thread_stride, hops, result);
  } else {
    launch(way == access_path::shared ? chase<access_path::shared> : chase<access_path::constant>,
           1, warp, texture, thread_stride, hops, result);
  }
}

void link_lines(std::byte* data, const uint32_t* next, uint32_t lines) {
  launch(store_links, lines / block_threads + 1, block_threads, data, next, lines);
}

void chase_lines(access_path way, const std::byte* data, uint32_t first, uint32_t untimed_hops,
                 uint32_t hops, kernel_output* result) {
  launch(way == access_path::cached ? chase_addresses<access_path::cached>
                                    : chase_addresses<access_path::uncached>,
         1, 1, data, first, untimed_hops, hops, result);
}

}  // namespace ferry::tools::probes
