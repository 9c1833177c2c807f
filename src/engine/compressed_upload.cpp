// The route `decode`: the tiles of each chunk go to a buffer on a GPU, which decodes them.
#include "engine/compressed_access.hpp"
#include "engine/fetched_tiles.hpp"
#include "engine/packers/device.hpp"
#include "engine/packers/memory.hpp"
#include "engine/transport/direct.hpp"
#include "engine/transport/ordered_scratch.hpp"
#include "engine/transport/stream_set.hpp"
#include "engine/transport/two_stage.hpp"

namespace ferry::detail {
namespace {

/// The scratch memory of an upload has the packed values of one chunk, and then the buffers.
class compressed_upload {
 public:
  compressed_upload(const coded_chunks& parts, std::span<const compressed_source> sources,
                    const device_packer* packer, backend& gpu, cudaStream_t stream)
      : chunks_(parts.chunks), packer_(packer), buffers_(parts.buffers), gpu_(gpu) {
    constexpr std::size_t line = 256;
    for (const coded_chunk& chunk : chunks_) {
      buffer_bytes_ =
          std::max(buffer_bytes_, round_up(contents_.emplace_back(chunk, sources).bytes(), line));
      if (packer != nullptr) {
        first_buffer_ =
            std::max(first_buffer_, round_up(static_cast<std::size_t>(chunk.packed.count), line));
      }
    }
    scratch_ =
        std::make_unique<ordered_scratch>(first_buffer_ + buffers_ * buffer_bytes_, gpu, stream);
  }

  [[nodiscard]] std::span<const fetched_tiles> contents() const noexcept { return contents_; }
  [[nodiscard]] std::size_t buffers() const noexcept { return buffers_; }

  [[nodiscard]] std::byte* buffer(std::size_t index) const noexcept {
    return scratch_->data() + first_buffer_ + index % buffers_ * buffer_bytes_;
  }

  /// Fills the chunk's buffer from pinned memory.
  void fetch(std::size_t index, cudaStream_t stream, const tuning& limits) const {
    const fetched_tiles& wanted = contents_[index];
    // A kernel would have to wait for a free multiprocessor, so a few parts get a DMA each. A small
    // copy still goes by kernel, since its DMA would queue behind the large ones of other streams.
    constexpr std::size_t few_parts = 8;
    const bool is_small = chunks_.size() == 1 && wanted.bytes() <= 256 * kib;
    stream_copier copier(
        gpu_, stream,
        {.kernels = is_small || wanted.parts().size() > few_parts, .crosses_link = true}, limits);
    for (const fetched_tiles::part& each : wanted.parts()) {
      copier.add({each.memory, buffer(index) + each.buffer_offset,
                  static_cast<std::ptrdiff_t>(each.bytes)});
    }
    copier.flush();
    if (const std::vector<chain_copy> unsized = wanted.kernel_copies(buffer(index));
        !unsized.empty()) {
      gpu_.codec().copy_chain(unsized, side::src, stream);
    }
  }

  void decode(std::size_t index, cudaStream_t stream) const {
    gpu_.codec().decode(contents_[index].decodings(buffer(index), scratch_->data()), stream);
    if (packer_ != nullptr) {
      packer_->enqueue(chunks_[index].packed, scratch_->data(), stream);
    }
  }

 private:
  const std::vector<coded_chunk>& chunks_;
  const device_packer* packer_;
  std::size_t buffers_;
  backend& gpu_;
  std::vector<fetched_tiles> contents_;
  std::size_t first_buffer_ = 0;
  std::size_t buffer_bytes_ = 0;
  std::unique_ptr<ordered_scratch> scratch_;
};

/// The GPU's side of a staged upload, whose dense sequence has each chunk's buffer in turn. It
/// decodes a chunk as soon as its last byte is there. With several buffers it does so on a stream
/// of its own, so that the link need not idle meanwhile.
class buffer_packer final : public device_packer {
 public:
  buffer_packer(const compressed_upload& upload, backend& gpu) : upload_(upload), gpu_(gpu) {
    for (const fetched_tiles& each : upload.contents()) {
      starts_.push_back(starts_.back() + static_cast<std::ptrdiff_t>(each.bytes()));
    }
    if (upload.buffers() > 1) {
      decoder_ = std::make_unique<stream_set>(gpu);
    }
  }

  [[nodiscard]] std::ptrdiff_t bytes() const noexcept { return starts_.back(); }

  /// It has scratch memory of its own, and needs its ranges in order on one stream.
  [[nodiscard]] bool uses_dma_only() const noexcept override { return true; }

  void enqueue(byte_range range, std::byte* packed, cudaStream_t stream) const override {
    auto index = static_cast<std::size_t>(std::ranges::upper_bound(starts_, range.first) -
                                          starts_.begin() - 1);
    for (std::ptrdiff_t at = range.first, stop = 0; at < range.first + range.count;
         at = stop, ++index) {
      stop = std::min(range.first + range.count, starts_[index + 1]);
      if (decoder_ && at == starts_[index] && index >= upload_.buffers()) {
        gpu_.wait(stream, last_use(index));
      }
      gpu_.copy(packed + (at - range.first), upload_.buffer(index) + (at - starts_[index]),
                static_cast<std::size_t>(stop - at), stream);
      if (stop == starts_[index + 1]) {
        decoder_ ? decode_beside(index, stream) : upload_.decode(index, stream);
      }
    }
  }

 private:
  /// Follows the work that was last queued on a chunk's buffer.
  [[nodiscard]] cudaEvent_t last_use(std::size_t index) const {
    return decoder_->event(index % upload_.buffers());
  }

  void decode_beside(std::size_t index, cudaStream_t link) const {
    cudaStream_t stream = decoder_->stream(0);
    gpu_.record(last_use(index), link);
    gpu_.wait(stream, last_use(index));
    upload_.decode(index, stream);
    gpu_.record(last_use(index), stream);
    if (index + 1 == upload_.contents().size()) {
      gpu_.wait(link, last_use(index));
    }
  }

  const compressed_upload& upload_;
  backend& gpu_;
  std::vector<std::ptrdiff_t> starts_{0};
  /// Null with one buffer.
  std::unique_ptr<stream_set> decoder_;
};

/// The host's side of a staged upload.
std::shared_ptr<const host_packer> tiles_packer(const compressed_upload& upload,
                                                const file_access* file, read_progress progress) {
  std::vector<stored_part> parts;
  for (const fetched_tiles& chunk : upload.contents()) {
    parts.insert(parts.end(), chunk.parts().begin(), chunk.parts().end());
  }
  if (file != nullptr) {
    return checking_packer(*file, parts, progress);
  }
  piece_list pieces;
  for (const stored_part& each : parts) {
    pieces.add({position_of(each.memory), 0}, static_cast<std::ptrdiff_t>(each.bytes));
  }
  return std::make_shared<host_memory_packer>(pack_map(pieces, side::src, side::src, true));
}

bool stage_buffers(const compressed_upload& upload, std::shared_ptr<const host_packer> tiles,
                   int device, const tuning& limits, const feeder_jobs* jobs, backend& gpu,
                   cudaStream_t stream) {
  const buffer_packer buffers(upload, gpu);
  stream_order order(stream, completion::nothing, gpu);
  const bool left_running = move_through_ring(
      {direction::up, std::move(tiles), buffers, buffers.bytes(), device, limits}, order, jobs);
  order.leave_running();
  return left_running;
}

}  // namespace

bool compressed_access::decode(const copy_step& step, const plan_options& options,
                               stream_order& order, const feeder_jobs* jobs,
                               std::atomic<std::size_t>* file_bytes) {
  backend& gpu = order.gpu();
  const coded_chunks& parts = step.coding;
  const bool staged = parts.transport == tile_transport::staged;
  if (options.capturing) {
    note_capture(step, gpu);
  } else if (staged) {
    // The workers must be told each tile's size before the call returns.
    wait_for_writers();
  }
  const std::unique_ptr<device_packer> packer =
      parts.needs_packer ? make_device_packer(step, side::dst, options, gpu) : nullptr;
  bool left_running = true;
  order.on_device(step.device(), [&](cudaStream_t stream) {
    const compressed_upload upload(parts, sources_, packer.get(), gpu, stream);
    if (staged) {
      left_running = stage_buffers(
          upload,
          tiles_packer(upload, step.ends.src.file(), {file_bytes, step.pieces.bytes(side::src)}),
          step.device(), options.limits, jobs, gpu, stream);
      return;
    }
    const auto fetch = [&](std::size_t index, cudaStream_t link) {
      upload.fetch(index, link, options.limits);
    };
    queue_coded_chunks(parts, direction::up, std::bind_front(&compressed_upload::decode, &upload),
                       fetch, false, gpu, stream);
  });
  return left_running;
}

}  // namespace ferry::detail
