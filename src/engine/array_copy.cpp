// Copies to and from CUDA arrays.
#include "backend/context.hpp"
#include "engine/cpu_copy.hpp"
#include "engine/execute.hpp"
#include "engine/gpu_copy.hpp"
#include "engine/log.hpp"
#include "engine/staging.hpp"
#include "memory/locator.hpp"
#include "plan/clashes.hpp"
#include "plan/describe.hpp"
#include "plan/extents.hpp"
#include "plan/region.hpp"
#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <algorithm>
#include <array>

namespace ferry::detail {
namespace {

/// A CUDA array, whose wire is its texels in row-major order.
class array_end final : public device_end {
 public:
  array_end(const operand& given, side which)
      : array_(given.array), which_(which), texel_bytes_(given.elements.element_bytes) {
    std::array<std::ptrdiff_t, 3> extents{1, 1, 1};
    std::ranges::copy_backward(given.elements.extents, extents.end());
    texels_.run = extents[2] * texel_bytes_;
    texels_.push({extents[0], extents[1] * texels_.run, 0});
    texels_.push({extents[1], texels_.run, 0});
  }

  [[nodiscard]] bool takes_any_wire() const noexcept override { return true; }
  [[nodiscard]] std::ptrdiff_t row_bytes() const noexcept { return texels_.run; }

  void enqueue(byte_range range, std::byte* wire, cudaStream_t stream) const override {
    for_each_box(texels_, range, [&](const box& part) {
      const std::ptrdiff_t bytes = part.form.bytes();
      enqueue_block({part.src_offset, bytes}, wire, part.form.run, stream);
      wire += bytes;
    });
  }

  /// `range` is part of a row, some rows of a slice, or some slices.
  void enqueue_block(byte_range range, std::byte* memory, std::ptrdiff_t pitch,
                     cudaStream_t stream) const {
    const auto count = [](std::ptrdiff_t value) { return static_cast<std::size_t>(value); };
    const std::ptrdiff_t height = texels_.axes()[1].extent;
    const std::ptrdiff_t first_row = range.first / texels_.run;
    const std::ptrdiff_t width = std::min(range.count, texels_.run);
    const std::ptrdiff_t rows = range.count / width;
    const cudaExtent extent{count(width / texel_bytes_), count(std::min(rows, height)),
                            count(divide_up(rows, height))};
    active_backend().copy_block({array_,
                                 {count(range.first % texels_.run / texel_bytes_),
                                  count(first_row % height), count(first_row / height)},
                                 extent,
                                 {memory, count(pitch), count(width), extent.height}},
                                which_, stream);
  }

 private:
  cudaArray_t array_;
  side which_;
  std::ptrdiff_t texel_bytes_;
  shape texels_;
};

/// The array as dense memory, at an address that no real memory has, for `describe` to match.
struct stand_in {
  explicit stand_in(const operand& given) : described(given) {
    if (given.array != nullptr) {
      described.elements = dense.emplace(
          region::dense(unreal_address(), given.elements.element_bytes, given.elements.extents));
    }
  }

  std::optional<region> dense;
  operand described;
};

/// Where all the pieces of one side live, which must be one place.
place common_place(std::span<const piece> pieces, side which, const operation& call) {
  locator finder(call.gpu(), which, call.captured_stream());
  place all = finder.find(pieces.front());
  for (const piece& part : pieces.subspan(1)) {
    const place found = finder.find(part);
    if (found != all && (found.on_gpu() || all.on_gpu())) {
      throw invalid_argument(
          "ferry::copy: the rows for a cuda_array lie partly on the host and partly on a GPU, or "
          "on two; gather them in one array first");
    }
    all = found == all ? all : place();
  }
  return all;
}

/// The pitch with which one DMA can take all of `pieces`, or 0.
std::ptrdiff_t dma_pitch(std::span<const piece> pieces, side which, std::ptrdiff_t row_bytes,
                         std::ptrdiff_t most_pitch) {
  const shape* form = pieces.front().strided;
  if (pieces.size() > 1) {
    return 0;
  }
  if (form == nullptr) {
    return row_bytes;
  }
  const std::ptrdiff_t pitch = form->axes().front().stride(which);
  return form->rank == 1 && form->run == row_bytes && pitch >= row_bytes && pitch <= most_pitch
             ? pitch
             : 0;
}

void between_arrays(const operand& src, const operand& dst, std::ptrdiff_t bytes, operation& call) {
  if (src.array == dst.array) {
    throw invalid_argument("ferry::copy: source and destination overlap: they are one cuda_array");
  }
  call.refuse_capture("a copy between two CUDA arrays");
  call.involve({memory_kind::device, src.array_device});
  call.involve({memory_kind::device, dst.array_device});
  call.drain();
  relay(array_end(src, side::src), src.array_device, array_end(dst, side::dst), dst.array_device,
        bytes);
}

void between_array_and_memory(const operand& image, side array_side, std::span<const piece> pieces,
                              operation& call) {
  const bool reads_array = array_side == side::src;
  const side memory_side = reads_array ? side::dst : side::src;
  const array_end array(image, array_side);
  const place memory = common_place(pieces, memory_side, call);
  call.involve(memory);
  call.involve({memory_kind::device, image.array_device});
  const std::ptrdiff_t pitch =
      memory.kind == memory_kind::pageable ||
              (memory.on_gpu() && memory.device != image.array_device)
          ? 0
          : dma_pitch(pieces, memory_side, array.row_bytes(),
                      call.gpu().properties(image.array_device).most_pitch);
  if (logging()) {
    log_route(pitch != 0        ? "dma"
              : memory.on_gpu() ? "relay"
                                : "staged",
              reads_array ? "CUDA array" : name_of(memory),
              reads_array ? name_of(memory) : "CUDA array", pieces);
  }
  if (pitch != 0) {
    call.on_device(image.array_device, [&](cudaStream_t stream) {
      array.enqueue_block({0, pieces.front().bytes},
                          erase_pointer(pieces.front().address(memory_side)), pitch, stream);
    });
    return;
  }
  call.refuse_capture("a copy between a CUDA array and memory that is neither dense nor pitched");
  call.drain();
  leg other(pieces, memory_side, std::nullopt, !memory.on_gpu());
  const std::ptrdiff_t bytes = other.bytes();
  if (!memory.on_gpu()) {
    const device_scope scope(image.array_device);
    if (reads_array) {
      prefault_destinations(pieces, image.array_device);
    }
    stage(reads_array ? direction::down : direction::up, host_memory_end(std::move(other)), array,
          bytes);
  } else if (reads_array) {
    relay(array, image.array_device, device_memory_end(std::move(other)), memory.device, bytes);
  } else {
    relay(device_memory_end(std::move(other)), memory.device, array, image.array_device, bytes);
  }
}

}  // namespace

void copy_with_array(const operand& src, const operand& dst, operation& call) {
  const profiler_range shown("CUDA array");
  copy_list list;
  const stand_in read(src);
  const stand_in written(dst);
  describe_in_order(read.described, written.described, list);
  require_whole_arrays(read.described, written.described);
  if (src.array != nullptr && dst.array != nullptr) {
    between_arrays(src, dst, list.pieces().front().bytes, call);
    return;
  }
  require_no_clash(list);
  const bool reads_array = src.array != nullptr;
  between_array_and_memory(reads_array ? src : dst, reads_array ? side::src : side::dst,
                           list.pieces(), call);
}

}  // namespace ferry::detail
