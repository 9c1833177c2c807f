#include "engine/gpu_copy.hpp"

#include "engine/tuning.hpp"
#include "system/checkpoint.hpp"

#include <algorithm>

namespace ferry::detail {
namespace {

// One launch's worth. The first is short, so that the GPU starts while the rest is gathered.
constexpr std::size_t most_gathered_at_first = 192;
constexpr std::size_t most_gathered = 1600;

// A piece of so few runs is cheaper as part of a shared launch than with its own.
constexpr std::ptrdiff_t most_runs_to_gather = 8;

}  // namespace

void gpu_copier::add(const piece& part) {
  if (part.strided == nullptr) {
    add_contiguous(part);
    return;
  }
  checkpoint::poll();
  const shape& form = *part.strided;
  const tuning& limits = current_tuning();
  if (!sides_.kernels ||
      (sides_.crosses_link && form.rank == 1 && form.run >= limits.narrowest_dma_row &&
       form.runs() > most_runs_to_gather && dma_takes(form.axes().front(), form.run))) {
    add_by_dma(part);
  } else if (form.runs() <= most_runs_to_gather) {
    for_each_offset(form.axes(), [&](std::ptrdiff_t from, std::ptrdiff_t to) {
      add_contiguous({part.src + from, part.dst + to, form.run});
    });
  } else {
    const box ordered = ordered_by(form, sides_.lead);
    gpu_.copy_strided(piece_of(part.src, part.dst, ordered), stream_);
  }
}

void gpu_copier::flush() {
  checkpoint::poll();
  if (gathered_.size() == 1) {
    const piece& only = gathered_.front();
    gpu_.copy(only.src, only.dst, static_cast<std::size_t>(only.bytes), stream_);
  } else if (!gathered_.empty()) {
    gpu_.copy_segments(gathered_, stream_);
  }
  gathered_.clear();
}

void gpu_copier::add_contiguous(const piece& part) {
  if (!sides_.kernels || part.bytes >= current_tuning().shortest_dma) {
    gpu_.copy(part.src, part.dst, static_cast<std::size_t>(part.bytes), stream_);
    return;
  }
  gathered_.push_back(part);
  if (gathered_.size() == (started_ ? most_gathered : most_gathered_at_first)) {
    started_ = true;
    flush();
  }
}

void gpu_copier::add_by_dma(const piece& part) {
  const std::span<const axis> axes = part.strided->axes();
  shape rows{.run = part.strided->run};
  if (dma_takes(axes.back(), rows.run)) {
    rows.push(axes.back());
  }
  for_each_offset(
      axes.first(axes.size() - rows.axes().size()), [&](std::ptrdiff_t from, std::ptrdiff_t to) {
        if (rows.rank == 0) {
          add_contiguous({part.src + from, part.dst + to, rows.run});
        } else {
          gpu_.copy_rows({part.src + from, part.dst + to, rows.bytes(), &rows}, stream_);
        }
      });
}

bool gpu_copier::dma_takes(const axis& along, std::ptrdiff_t run) {
  const auto [least, most] = std::minmax(along.src_stride, along.dst_stride);
  return least >= run && most <= gpu_.properties(gpu_.current_device()).most_pitch;
}

void device_memory_end::enqueue(byte_range range, std::byte* wire, cudaStream_t stream) const {
  gpu_copier copier(stream, {.kernels = !takes_any_wire()});
  memory_.for_each_piece(range, wire, [&](const piece& part) { copier.add(part); });
  copier.flush();
}

}  // namespace ferry::detail
