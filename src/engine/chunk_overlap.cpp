#include "engine/chunk_overlap.hpp"

#include "backend/handles.hpp"
#include "system/progress_hook.hpp"

#include <deque>

namespace ferry::detail {
namespace {

struct stage_on_stream {
  const chunk_stages::stage& queue;
  cudaStream_t stream;
  /// For each slot, the end of its last chunk in this stage.
  std::deque<owned_event> ends = {};

  [[nodiscard]] cudaEvent_t end_of(std::size_t chunk) const {
    return ends[chunk % ends.size()].get();
  }
};

void queue_overlapped(const chunk_stages& stages, stage_on_stream first, stage_on_stream second,
                      backend& gpu) {
  for (std::size_t slot = 0; slot < stages.slots; ++slot) {
    first.ends.emplace_back(false, gpu);
    second.ends.emplace_back(false, gpu);
  }
  const auto queue_first = [&](std::size_t chunk) {
    if (chunk >= stages.slots) {
      gpu.wait(first.stream, second.end_of(chunk));
    }
    first.queue(chunk, first.stream);
    gpu.record(first.end_of(chunk), first.stream);
  };
  queue_first(0);
  for (std::size_t chunk = 0; chunk < stages.chunks; ++chunk) {
    progress_hook::poll();
    // The first stage stays a chunk ahead, so it has work while the second holds the caller.
    if (chunk + 1 < stages.chunks) {
      queue_first(chunk + 1);
    }
    if (stages.second_needs_result) {
      gpu.synchronize(first.end_of(chunk));
    } else {
      gpu.wait(second.stream, first.end_of(chunk));
    }
    second.queue(chunk, second.stream);
    gpu.record(second.end_of(chunk), second.stream);
  }
}

}  // namespace

void queue_chunks(const chunk_stages& stages, backend& gpu, cudaStream_t stream) {
  const bool up = stages.way == direction::up;
  if (stages.slots == 1) {
    for (std::size_t chunk = 0; chunk < stages.chunks; ++chunk) {
      (up ? stages.transfer : stages.code)(chunk, stream);
      if (stages.second_needs_result) {
        gpu.synchronize(stream);
      }
      (up ? stages.code : stages.transfer)(chunk, stream);
    }
    return;
  }
  // A stream that is shared between calls could be stalled by another caller's.
  const owned_stream link(true, gpu);
  try {
    gpu.wait(link.get(), record_event(stream, gpu)->get());
    const auto coding = [&] { return stage_on_stream{stages.code, stream}; };
    const auto transfers = [&] { return stage_on_stream{stages.transfer, link.get()}; };
    queue_overlapped(stages, up ? transfers() : coding(), up ? coding() : transfers(), gpu);
    gpu.wait(stream, record_event(link.get(), gpu)->get());
  } catch (...) {
    ignore_errors([&] { gpu.synchronize(link.get()); });
    throw;
  }
}

}  // namespace ferry::detail
