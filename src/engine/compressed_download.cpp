#include "engine/compressed_download.hpp"

#include "engine/chunk_overlap.hpp"
#include "engine/copy.hpp"
#include "engine/device_packers.hpp"
#include "engine/ordered_scratch.hpp"

namespace ferry::detail {
namespace {

/// The scratch memory of a download: the packed values of one chunk, its tiles' headers, and for
/// each slot a chunk's stored tiles and their offsets.
struct download_layout {
  // A third slot lets DMA go on while the caller pins memory for the next chunk. Packing takes a
  // chunk of scratch memory too, so a download that packs has only two slots.
  explicit download_layout(const coded_chunks& parts)
      : slots(std::min<std::size_t>(parts.chunks.size(), parts.needs_packer ? 2 : 3)) {
    std::size_t values = 0;
    std::size_t tiles = 0;
    for (const coded_chunk& chunk : parts.chunks) {
      values = std::max(values, static_cast<std::size_t>(chunk.packed.count));
      tiles = std::max(tiles, chunk.tiles);
    }
    constexpr std::size_t line = 256;
    headers = parts.needs_packer ? round_up(values, line) : 0;
    first_slot = headers + round_up(tiles * sizeof(tile_header), line);
    offsets_in_slot = round_up(values + tiles * tile_alignment, line);
    slot_bytes = offsets_in_slot + round_up((tiles + 1) * sizeof(std::uint64_t), line);
  }

  [[nodiscard]] std::size_t bytes() const noexcept { return first_slot + slots * slot_bytes; }

  std::size_t slots;
  std::size_t headers;
  std::size_t first_slot;
  std::size_t offsets_in_slot;
  std::size_t slot_bytes;
};

class compressed_download {
 public:
  compressed_download(const coded_chunks& parts, const device_packer* packer, tile_log& log,
                      backend& gpu, cudaStream_t stream)
      : chunks_(parts.chunks),
        packer_(packer),
        log_(log),
        table_is_pinned_(log.table_pinned_by() && log.table_pinned_by()->exists()),
        gpu_(gpu),
        layout_(parts),
        scratch_(layout_.bytes(), gpu, stream) {
    for (const coded_chunk& chunk : chunks_) {
      first_tiles_.push_back(first_tiles_.back() + chunk.tiles);
    }
  }

  [[nodiscard]] std::size_t slots() const noexcept { return layout_.slots; }

  /// Leaves the chunk's tiles in its slot, and their offsets there and in the log's table.
  void encode(std::size_t index, cudaStream_t stream) const {
    const coded_chunk& chunk = chunks_[index];
    if (packer_ != nullptr) {
      packer_->enqueue(chunk.packed, scratch_.data(), stream);
    }
    std::vector<encoder_input> inputs;
    inputs.reserve(chunk.ranges.size());
    for (const array_range& range : chunk.ranges) {
      inputs.push_back({packer_ != nullptr ? scratch_.data() + range.packed_offset : range.memory,
                        static_cast<std::uint32_t>(range.end - range.begin), range.format});
    }
    gpu_.encode({inputs, index == 0 ? nullptr : offsets(index - 1) + chunks_[index - 1].tiles,
                 offsets(index), reinterpret_cast<tile_header*>(scratch_.data() + layout_.headers),
                 stored(index)},
                stream);
    const piece ends{reinterpret_cast<std::byte*>(offsets(index) + 1),
                     reinterpret_cast<std::byte*>(log_.offsets() + first_tiles_[index] + 1),
                     static_cast<std::ptrdiff_t>(chunk.tiles * sizeof(std::uint64_t))};
    // A DMA would queue behind that of the chunk before, and the link would then idle while the
    // CPU learns this chunk's size.
    if (table_is_pinned_) {
      gpu_.copy_segments({&ends, 1}, stream);
    } else {
      gpu_.copy(ends.src, ends.dst, static_cast<std::size_t>(ends.bytes), stream);
    }
  }

  void write_by_kernel(std::size_t index, cudaStream_t stream) const {
    const log_copy job = log_.kernel_copy(offsets(index), chunks_[index].tiles, stored(index));
    gpu_.copy_log({&job, 1}, side::dst, stream);
  }

  /// The chunk must have been encoded. This is an ordinary copy, by DMA or through the ring.
  void write_exact_size(std::size_t index, cudaStream_t stream) const {
    const std::uint64_t end = log_.offsets()[first_tiles_[index + 1]];
    log_.grow(end);
    copy_description blocks;
    const std::byte* next = stored(index);
    log_.for_each_block(log_.offsets()[first_tiles_[index]], end, [&](const auto& part) {
      blocks.add_bytes(std::exchange(next, next + part.bytes), part.data, part.bytes);
    });
    start_copy(blocks, stream);
  }

 private:
  [[nodiscard]] std::byte* stored(std::size_t index) const noexcept {
    return scratch_.data() + layout_.first_slot + index % layout_.slots * layout_.slot_bytes;
  }
  [[nodiscard]] std::uint64_t* offsets(std::size_t index) const noexcept {
    return reinterpret_cast<std::uint64_t*>(stored(index) + layout_.offsets_in_slot);
  }

  const std::vector<coded_chunk>& chunks_;
  const device_packer* packer_;
  tile_log& log_;
  bool table_is_pinned_;
  backend& gpu_;
  download_layout layout_;
  ordered_scratch scratch_;
  /// Each chunk's first tile in the log.
  std::vector<std::size_t> first_tiles_{0};
};

}  // namespace

void download_compressed(const copy_plan& plan, const copy_step& step, const coded_chunks& parts,
                         tile_log& log, bool reserved, stream_order& order) {
  backend& gpu = order.gpu();
  const std::unique_ptr<device_packer> packer =
      parts.needs_packer ? make_device_packer(step, side::src, plan.options, gpu) : nullptr;
  order.on_device(step.device(), [&](cudaStream_t stream) {
    const compressed_download work(parts, packer.get(), log, gpu, stream);
    queue_chunks({.way = direction::down,
                  .chunks = parts.chunks.size(),
                  .slots = work.slots(),
                  .code = std::bind_front(&compressed_download::encode, &work),
                  .transfer = std::bind_front(reserved ? &compressed_download::write_by_kernel
                                                       : &compressed_download::write_exact_size,
                                              &work),
                  .second_needs_result = !reserved},
                 gpu, stream);
    if (reserved) {
      log.complete_after(record_event(stream, gpu));
    } else {
      gpu.synchronize(stream);
      log.complete();
    }
  });
}

}  // namespace ferry::detail
