#include "engine/compressed_upload.hpp"

#include "engine/chunk_overlap.hpp"
#include "engine/cpu_copy.hpp"
#include "engine/device_packers.hpp"
#include "engine/gated_transfer.hpp"
#include "engine/ordered_scratch.hpp"
#include "engine/slot_contents.hpp"
#include "engine/staged_transfer.hpp"
#include "engine/stream_copier.hpp"
#include "memory/workers.hpp"

namespace ferry::detail {
namespace {

/// The scratch memory of an upload has the packed values of one chunk, and then the slots.
class compressed_upload {
 public:
  compressed_upload(const coded_chunks& parts, std::span<const compressed_source> sources,
                    const device_packer* packer, std::size_t slots, backend& gpu,
                    cudaStream_t stream)
      : chunks_(parts.chunks), packer_(packer), slots_(slots), gpu_(gpu) {
    constexpr std::size_t line = 256;
    for (const coded_chunk& chunk : chunks_) {
      slot_bytes_ =
          std::max(slot_bytes_, round_up(contents_.emplace_back(chunk, sources).bytes(), line));
      if (packer != nullptr) {
        first_slot_ =
            std::max(first_slot_, round_up(static_cast<std::size_t>(chunk.packed.count), line));
      }
    }
    scratch_ = std::make_unique<ordered_scratch>(first_slot_ + slots * slot_bytes_, gpu, stream);
  }

  [[nodiscard]] std::span<const slot_contents> contents() const noexcept { return contents_; }

  [[nodiscard]] std::byte* slot(std::size_t index) const noexcept {
    return scratch_->data() + first_slot_ + index % slots_ * slot_bytes_;
  }

  /// Fills the chunk's slot from pinned memory.
  void fetch(std::size_t index, cudaStream_t stream, const tuning& limits) const {
    const slot_contents& wanted = contents_[index];
    // A kernel would have to wait for a free multiprocessor, so a few parts get a DMA each.
    constexpr std::size_t few_parts = 8;
    stream_copier copier(
        gpu_, stream, {.kernels = wanted.parts().size() > few_parts, .crosses_link = true}, limits);
    for (const slot_contents::part& each : wanted.parts()) {
      copier.add(
          {each.host, slot(index) + each.slot_offset, static_cast<std::ptrdiff_t>(each.bytes)});
    }
    copier.flush();
    if (const std::vector<log_copy> unsized = wanted.kernel_copies(slot(index)); !unsized.empty()) {
      gpu_.copy_log(unsized, side::src, stream);
    }
  }

  void decode(std::size_t index, cudaStream_t stream) const {
    gpu_.decode(contents_[index].decodings(slot(index), scratch_->data()), stream);
    if (packer_ != nullptr) {
      packer_->enqueue(chunks_[index].packed, scratch_->data(), stream);
    }
  }

 private:
  const std::vector<coded_chunk>& chunks_;
  const device_packer* packer_;
  std::size_t slots_;
  backend& gpu_;
  std::vector<slot_contents> contents_;
  std::size_t first_slot_ = 0;
  std::size_t slot_bytes_ = 0;
  std::unique_ptr<ordered_scratch> scratch_;
};

/// The GPU's side of a staged upload, whose dense sequence has each chunk's slot in turn. It
/// decodes a chunk as soon as its last byte is there.
class slot_packer final : public device_packer {
 public:
  slot_packer(const compressed_upload& upload, backend& gpu) : upload_(upload), gpu_(gpu) {
    for (const slot_contents& each : upload.contents()) {
      starts_.push_back(starts_.back() + static_cast<std::ptrdiff_t>(each.bytes()));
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
      gpu_.copy(packed + (at - range.first), upload_.slot(index) + (at - starts_[index]),
                static_cast<std::size_t>(stop - at), stream);
      if (stop == starts_[index + 1]) {
        upload_.decode(index, stream);
      }
    }
  }

 private:
  const compressed_upload& upload_;
  backend& gpu_;
  std::vector<std::ptrdiff_t> starts_{0};
};

void stage_slots(const compressed_upload& upload, int device, const tuning& limits,
                 const feeder_jobs* jobs, backend& gpu, cudaStream_t stream) {
  piece_list pieces;
  for (const slot_contents& chunk : upload.contents()) {
    for (const slot_contents::part& each : chunk.parts()) {
      pieces.add({position_of(each.host), 0}, static_cast<std::ptrdiff_t>(each.bytes));
    }
  }
  const auto host = [&] {
    return std::make_unique<host_memory_packer>(pack_map(pieces, side::src, side::src, true));
  };
  const slot_packer slots(upload, gpu);
  if (jobs != nullptr) {
    stream_order order(stream, completion::nothing, gpu);
    // The plan has the `limits`.
    auto job = start_gated(direction::up, {[plan = jobs->plan] {}, host()}, slots, slots.bytes(),
                           device, order, limits);
    order.leave_running();
    if (job != nullptr) {
      jobs->started.push_back(std::move(job));
      return;
    }
  }
  gpu.synchronize(stream);
  run_staged({direction::up, *host(), workers_for(device, gpu), limits}, slots, slots.bytes(), gpu);
}

}  // namespace

bool gpu_can_fetch(std::span<const compressed_source> sources) {
  // Asking whether a context exists takes as long as planning a small array does.
  std::optional<context> known;
  bool pinned = true;
  const auto check = [&](const std::optional<context>& pinned_by) {
    pinned = pinned && pinned_by && (pinned_by == known || pinned_by->exists());
    known = pinned_by;
  };
  for (const compressed_source& source : sources) {
    // Only pinned memory is ever being written.
    if (source.contents != nullptr && !source.being_written) {
      const compressed_contents& contents = *source.contents;
      check(contents.log->table_pinned_by());
      contents.log->for_each_block(contents.offsets()[0], contents.offsets()[contents.tiles],
                                   [&](const auto& part) { check(part.pinned_by); });
    }
  }
  return pinned;
}

void upload_compressed(const copy_plan& plan, const copy_step& step,
                       std::span<compressed_source> sources, stream_order& order,
                       const feeder_jobs* jobs) {
  backend& gpu = order.gpu();
  const tuning& limits = plan.options.limits;
  const bool staged = !gpu_can_fetch(sources);
  for (compressed_source& source : sources) {
    // The workers must be told each tile's size before the call returns.
    if (staged && source.being_written) {
      source.contents->log->wait_until_complete();
      source.being_written = false;
    }
  }
  const coded_chunks parts = cut_into_chunks(plan, step, side::src);
  const std::unique_ptr<device_packer> packer =
      parts.needs_packer ? make_device_packer(step, side::dst, plan.options, gpu) : nullptr;
  // With three slots the link stays busy while a decoder waits behind the program's own kernels.
  // A captured copy stays on its stream, since a second one would have to outlive the capture.
  const std::size_t slots =
      staged || plan.options.capturing ? 1 : std::min<std::size_t>(parts.chunks.size(), 3);
  order.on_device(step.device(), [&](cudaStream_t stream) {
    const compressed_upload upload(parts, sources, packer.get(), slots, gpu, stream);
    if (staged) {
      stage_slots(upload, step.device(), limits, jobs, gpu, stream);
      return;
    }
    queue_chunks({.way = direction::up,
                  .chunks = parts.chunks.size(),
                  .slots = slots,
                  .code = std::bind_front(&compressed_upload::decode, &upload),
                  .transfer = [&](std::size_t index,
                                  cudaStream_t link) { upload.fetch(index, link, limits); }},
                 gpu, stream);
  });
}

}  // namespace ferry::detail
