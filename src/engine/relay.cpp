#include "engine/relay.hpp"

#include "engine/stream_set.hpp"

#include <algorithm>

namespace ferry::detail {

void run_relayed(const device_packer& src, const device_packer& dst, per_side<int> devices,
                 std::ptrdiff_t bytes, backend& gpu, const tuning& limits) {
  const auto streams_on = [&](int device) {
    const device_scope scope(device, gpu);
    return stream_set(gpu);
  };
  const std::ptrdiff_t step = std::min(bytes, limits.largest_dma);
  // The writer reads the reader's scratch memory, so it must be destroyed first, which waits.
  stream_set reader = streams_on(devices.src);
  stream_set writer = streams_on(devices.dst);
  std::size_t index = 0;
  for (std::ptrdiff_t first = 0; first < bytes; first += step, ++index) {
    const byte_range range{first, std::min(step, bytes - first)};
    std::byte* packed = reader.scratch(index, static_cast<std::size_t>(step));
    std::byte* arrived = writer.scratch(index, static_cast<std::size_t>(step));
    {
      const device_scope scope(devices.src, gpu);
      if (index >= stream_set::stream_count) {
        gpu.wait(reader.stream(index), writer.event(index - stream_set::stream_count));
      }
      src.enqueue(range, packed, reader.stream(index));
      gpu.record(reader.event(index), reader.stream(index));
    }
    const device_scope scope(devices.dst, gpu);
    gpu.wait(writer.stream(index), reader.event(index));
    gpu.copy_peer({packed, arrived, range.count}, devices.src, devices.dst, writer.stream(index));
    dst.enqueue(range, arrived, writer.stream(index));
    gpu.record(writer.event(index), writer.stream(index));
  }
  for (std::size_t each = 0; each < stream_set::stream_count; ++each) {
    gpu.synchronize(writer.stream(each));
  }
}

}  // namespace ferry::detail
