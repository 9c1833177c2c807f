#include "engine/lane.hpp"
#include "engine/staging.hpp"
#include "engine/tuning.hpp"

#include <algorithm>

namespace ferry::detail {
namespace {

lane lane_on(int device) {
  const device_scope scope(device);
  return {};
}

}  // namespace

void relay(const device_end& src, int src_device, const device_end& dst, int dst_device,
           std::ptrdiff_t bytes) {
  backend& gpu = active_backend();
  const std::ptrdiff_t run = std::min(bytes, current_tuning().longest_run);
  const auto run_bytes = static_cast<std::size_t>(run);
  // The writer reads the reader's scratch, so it is destroyed, and waits, first.
  lane reader = lane_on(src_device);
  lane writer = lane_on(dst_device);
  std::size_t turn = 0;
  for (std::ptrdiff_t first = 0; first < bytes; first += run, ++turn) {
    const byte_range range{first, std::min(run, bytes - first)};
    std::byte* gathered = reader.scratch(turn, run_bytes);
    std::byte* arrived = writer.scratch(turn, run_bytes);
    {
      const device_scope scope(src_device);
      if (turn >= lane::stream_count) {
        gpu.wait(reader.stream(turn), writer.event(turn - lane::stream_count));
      }
      src.enqueue(range, gathered, reader.stream(turn));
      gpu.record(reader.event(turn), reader.stream(turn));
    }
    const device_scope scope(dst_device);
    gpu.wait(writer.stream(turn), reader.event(turn));
    gpu.copy_peer({gathered, arrived, range.count}, src_device, dst_device, writer.stream(turn));
    dst.enqueue(range, arrived, writer.stream(turn));
    gpu.record(writer.event(turn), writer.stream(turn));
  }
  for (std::size_t each = 0; each < lane::stream_count; ++each) {
    gpu.synchronize(writer.stream(each));
  }
}

}  // namespace ferry::detail
