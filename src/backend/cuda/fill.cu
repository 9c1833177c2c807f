#include "backend/backend.hpp"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/word_loops.cuh"
#include "system/byte_size.hpp"

#include <algorithm>
#include <numeric>

namespace ferry::detail {
namespace {

constexpr unsigned threads = 256;
constexpr unsigned words_per_thread = 4;

/// The value, repeated until it ends on a word's boundary.
template <class Word>
struct pattern {
  divider period;
  Word words[longest_fill_value];
};

template <class Word, class Nest>
__global__ void __launch_bounds__(threads)
    fill_words(std::byte* dst, const Nest nest, const pattern<Word> repeated) {
  // Arguments are constant memory, which serves a warp one address at a time.
  __shared__ Word words[longest_fill_value];
  if (threadIdx.x < repeated.period.divisor) {
    words[threadIdx.x] = repeated.words[threadIdx.x];
  }
  __syncthreads();
  const unsigned first = blockIdx.x * (threads * words_per_thread) + threadIdx.x;
#pragma unroll
  for (unsigned step = 0; step < words_per_thread; ++step) {
    if (unsigned iteration = first + step * threads; iteration < nest.iterations) {
      auto* target = reinterpret_cast<Word*>(dst + nest.at(iteration).dst);
      *target = words[repeated.period.take_digit(iteration)];
    }
  }
}

/// Fills `loops` starting from byte `phase` of the value.
void fill_from(std::byte* dst, const loop_nest& loops, std::span<const std::byte> value,
               std::size_t phase, cudaStream_t stream) {
  const unsigned word_bytes =
      word_bytes_for(reinterpret_cast<std::uintptr_t>(dst) | alignment_bits(loops, side::dst));
  with_word(word_bytes, [&]<class Word>(Word) {
    for_each_launch(loops, max_words_per_launch * word_bytes, [&](const box& each) {
      const std::size_t period_bytes = std::lcm(value.size(), sizeof(Word));
      pattern<Word> repeated{divider::by(static_cast<std::ptrdiff_t>(period_bytes / sizeof(Word))),
                             {}};
      auto* bytes = reinterpret_cast<std::byte*>(repeated.words);
      for (std::size_t index = 0; index < period_bytes; ++index) {
        bytes[index] = value[(phase + index) % value.size()];
      }
      with_word_loops(each.loops, word_bytes, [&]<class Nest>(const Nest& nest) {
        launch(fill_words<Word, Nest>, divide_up(nest.iterations, threads * words_per_thread),
               threads, 0, stream, dst + each.dst_offset, nest, repeated);
      });
      phase += static_cast<std::size_t>(each.loops.bytes());
    });
  });
}

}  // namespace

void launch_fill(std::byte* dst, const loop_nest& loops, std::span<const std::byte> value,
                 cudaStream_t stream) {
  constexpr std::ptrdiff_t worth_three_launches = 1 << 20;
  if (loops.rank > 0 || loops.run < worth_three_launches) {
    fill_from(dst, loops, value, 0, stream);
    return;
  }
  // Ragged ends are filled apart, so that they do not narrow the words of all the rest.
  const auto head =
      static_cast<std::ptrdiff_t>(-reinterpret_cast<std::uintptr_t>(dst) % widest_word);
  const std::ptrdiff_t body = (loops.run - head) / widest_word * widest_word;
  std::ptrdiff_t done = 0;
  for (const std::ptrdiff_t bytes : {head, body, loops.run - head - body}) {
    fill_from(dst + done, {.run = bytes}, value, static_cast<std::size_t>(done), stream);
    done += bytes;
  }
}

}  // namespace ferry::detail
