#include "bench/timed_kernel.hpp"

#include "backend/host/host_backend.hpp"
#include "bench/baseline.hpp"
#include "bench/data.hpp"
#include "bench/stopwatch.hpp"
#include "bench/user_kernels.hpp"
#include "machine/machine.hpp"

#include <algorithm>

namespace ferry::tools {
namespace {

using word = std::uint32_t;

word* words(const std::byte* data) { return reinterpret_cast<word*>(detail::erase_pointer(data)); }

}  // namespace

timed_kernel::timed_kernel(std::byte* on_gpu, std::size_t bytes, double seconds) {
  if (on_host_backend()) {
    return;
  }
  const auto time_once = [&] {
    const stopwatch watch;
    launch(on_gpu, on_gpu, bytes, cudaStreamLegacy);
    baseline::wait();
    return watch.elapsed().count();
  };
  rounds_ = 1000;
  // The first launch loads the kernel.
  time_once();
  for (int attempt = 0; attempt < 6; ++attempt) {
    rounds_ = static_cast<unsigned>(std::clamp(rounds_ * seconds / time_once(), 1.0, 1e6));
  }
}

void timed_kernel::launch(const std::byte* in, std::byte* out, std::size_t bytes,
                          cudaStream_t stream) const {
  const std::size_t count = bytes / sizeof(word);
  auto* simulator = dynamic_cast<detail::host_backend*>(&detail::active_backend());
  if (simulator == nullptr) {
    launch_scramble(words(in), words(out), count, rounds_, stream);
    return;
  }
  const detail::piece all{detail::erase_pointer(in), out, static_cast<std::ptrdiff_t>(bytes)};
  simulator->enqueue(stream, [simulator, all, count, device = current_device().get()] {
    const word* from = words(simulator->memory().host_address(all, detail::side::src, device));
    std::transform(from, from + count,
                   words(simulator->memory().host_address(all, detail::side::dst, device)),
                   [](word value) { return value * scramble_factor + scramble_increment; });
  });
}

copy_pattern timed_kernel::pattern(std::size_t bytes) const {
  // The generator's rounds compose into a single multiply-add, which makes verification cheap.
  word factor = 1;
  word increment = 0;
  for (unsigned round = 0; round < rounds_; ++round) {
    factor *= scramble_factor;
    increment = increment * scramble_factor + scramble_increment;
  }
  return {bytes, bytes, [=](const std::byte* src, const std::byte* dst) {
            return holds_for_all(bytes / sizeof(word), [=](std::size_t at) {
              return words(dst)[at] == words(src)[at] * factor + increment;
            });
          }};
}

}  // namespace ferry::tools
