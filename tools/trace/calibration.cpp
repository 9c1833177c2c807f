#include "trace/calibration.hpp"

#include "backend/backend.hpp"
#include "bench/row_layout.hpp"
#include "system/byte_size.hpp"

#include <ferry/copy.hpp>

namespace ferry::tools {
namespace {

using detail::mib;

bench_case narrow_rows(endpoints ends, std::size_t bytes, bool gaps_in_source) {
  constexpr std::size_t width = 16;
  const std::size_t src_pitch = gaps_in_source ? 2 * width : width;
  const std::size_t dst_pitch = 3 * width - src_pitch;
  const row_layout rows{bytes / width, width, src_pitch, dst_pitch};
  return rows.by_ferry(ends);
}

}  // namespace

std::vector<row> calibrate(int gpu) {
  detail::active_backend().set_device(gpu);
  bench_run run("calibration", {.device = gpu});
  const std::size_t largest = run.size(256 * mib, 16 * mib);
  const int repeat = run.repeat(3, 1);
  arena_pair pageable(memory_kind::pageable, largest);
  arena_pair device(memory_kind::device, largest);
  const auto time = [&](const workload& work, const bench_case& timed_case, int samples) {
    run.measure(work, {&timed_case, 1}, samples);
  };
  for (const bool up : {true, false}) {
    const endpoints ends = endpoints_for(up, pageable, device);
    for (const std::size_t bytes : sizes_up_to(largest, {mib, 4 * mib, 16 * mib, 64 * mib})) {
      time({"dense", direction_name(up), bytes}, ferry_copy_case("ferry", ends, bytes), repeat);
    }
    time({"narrow rows", direction_name(up), largest / 8}, narrow_rows(ends, largest / 8, up),
         repeat);
    constexpr std::size_t small = 4096;
    time({"one small copy", direction_name(up), small, figure_scale::microseconds()},
         cuda_copy_case("pageable", ends, small), 10 * repeat);
  }
  time({"narrow rows", "device", largest / 8},
       narrow_rows({&device.source, &device.destination}, largest / 8, true), repeat);
  time({"untouched", "down", largest},
       new_memory_case(
           "ferry", device.source, largest,
           [largest](const std::byte* src, std::byte* dst) { copy_bytes(src, dst, largest); }),
       repeat);
  return run.rows();
}

}  // namespace ferry::tools
