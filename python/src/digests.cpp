// Tells ferry.torch whether memory has changed, which PyTorch's own count of writes cannot.
#include "digests.hpp"

#include "array_view.hpp"
#include "backend/handles.hpp"
#include "codec/digest.hpp"
#include "gil.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

namespace ferry::python {
namespace {

/// On a GPU, `results` must be pinned, and `scratch` be as much GPU memory.
void hash(const std::vector<std::pair<std::uintptr_t, std::size_t>>& addresses_and_sizes,
          std::uintptr_t results, std::uintptr_t scratch, std::optional<int> device,
          std::uintptr_t stream) {
  std::vector<std::span<const std::byte>> ranges;
  ranges.reserve(addresses_and_sizes.size());
  for (const auto& [address, size] : addresses_and_sizes) {
    ranges.emplace_back(std::bit_cast<const std::byte*>(address), size);
  }
  auto* sums = std::bit_cast<detail::digest*>(results);
  without_gil([&] {
    if (!device) {
      std::ranges::transform(ranges, sums, detail::digest_of);
      return;
    }
    detail::backend& gpu = detail::active_backend();
    const detail::device_scope scope(*device, gpu);
    gpu.codec().hash(ranges, std::bit_cast<detail::digest*>(scratch), stream_at(stream));
    // A DMA could have to queue behind large downloads, and would hold up the stream meanwhile.
    const detail::piece down{std::bit_cast<const std::byte*>(scratch),
                             static_cast<std::byte*>(gpu.locate(sums).device_address),
                             static_cast<std::ptrdiff_t>(ranges.size() * sizeof(detail::digest))};
    gpu.copy_segments({&down, 1}, stream_at(stream));
  });
}

}  // namespace

void bind_digests(nanobind::module_& core) {
  using namespace nb::literals;
  core.def("hash", hash, "ranges"_a, "results"_a, "scratch"_a, "device"_a.none(), "stream"_a);
}

}  // namespace ferry::python
