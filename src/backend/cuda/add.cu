#include "backend/cuda/kernels.hpp"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/word_loops.cuh"
#include "system/byte_size.hpp"

namespace ferry::detail {
namespace {

constexpr unsigned threads = 256;

template <class T, int Count>
struct alignas(Count * sizeof(T)) lanes {
  T values[Count];
};

// `c` may be `a` or `b`, so nothing here is __restrict__.
template <class T, int Count, class Nest>
__global__ void __launch_bounds__(threads)
    add_words(const std::byte* a, const std::byte* b, std::byte* c, const Nest inputs,
              const Nest output) {
  using word = lanes<T, Count>;
  const unsigned iteration = blockIdx.x * threads + threadIdx.x;
  if (iteration >= output.iterations) {
    return;
  }
  const offsets from = inputs.at(iteration);
  word sum = *reinterpret_cast<const word*>(a + from.src);
  const word other = *reinterpret_cast<const word*>(b + from.dst);
#pragma unroll
  for (int lane = 0; lane < Count; ++lane) {
    sum.values[lane] += other.values[lane];
  }
  *reinterpret_cast<word*>(c + output.at(iteration).dst) = sum;
}

template <class T, int Count>
void launch_words(const addition& sum, cudaStream_t stream) {
  constexpr std::ptrdiff_t word_bytes = Count * sizeof(T);
  std::ptrdiff_t done = 0;
  for_each_launch(sum.output, max_words_per_launch * word_bytes, [&](const box& out) {
    const box in = leading_box(sum.inputs, {done, out.loops.bytes()});
    with_word_loops(out.loops, word_bytes, [&]<class Nest>(const Nest& output) {
      launch(add_words<T, Count, Nest>, divide_up(output.iterations, threads), threads, 0, stream,
             sum.a + in.src_offset, sum.b + in.dst_offset, sum.c + out.dst_offset,
             Nest::over_words(in.loops, word_bytes), output);
    });
    done += out.loops.bytes();
  });
}

template <class T>
void launch_typed(const addition& sum, cudaStream_t stream) {
  // The ragged end of each run is added apart, so that it does not narrow the words of the rest.
  addition body = sum;
  body.inputs.run = body.output.run = sum.output.run / widest_word * widest_word;
  const std::uint64_t bits =
      reinterpret_cast<std::uintptr_t>(sum.a) | reinterpret_cast<std::uintptr_t>(sum.b) |
      reinterpret_cast<std::uintptr_t>(sum.c) | alignment_bits(body.inputs, side::src) |
      alignment_bits(body.inputs, side::dst) | alignment_bits(body.output, side::dst);
  addition rest = sum;
  if (word_bytes_for(bits) == widest_word) {
    launch_words<T, widest_word / sizeof(T)>(body, stream);
    rest.a += body.output.run;
    rest.b += body.output.run;
    rest.c += body.output.run;
    rest.inputs.run = rest.output.run -= body.output.run;
  }
  launch_words<T, 1>(rest, stream);
}

}  // namespace

void launch_add(const addition& sum, cudaStream_t stream) {
  with_number_type(sum.type, [&]<class T>(T) { launch_typed<T>(sum, stream); });
}

}  // namespace ferry::detail
