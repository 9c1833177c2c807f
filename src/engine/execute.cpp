#include "engine/execute.hpp"

#include "backend/context.hpp"
#include "engine/cpu_copy.hpp"
#include "engine/gpu_copy.hpp"
#include "engine/log.hpp"
#include "engine/staging.hpp"
#include "engine/tuning.hpp"
#include "memory/locator.hpp"
#include "memory/workers.hpp"

#include <ferry/error.hpp>

#include <algorithm>
#include <vector>

namespace ferry::detail {
namespace {

/// The pieces that go between the same places by the same route.
class convoy {
 public:
  convoy(route way, const place& src, const place& dst) : way(way), src(src), dst(dst) {}

  /// Adds the pieces of `all` from `first` up to `end`, which lie where the locators last looked.
  void add(piece_range all, std::ptrdiff_t first, std::ptrdiff_t end, const locator& reads,
           const locator& writes) {
    if (together_.size() == 0) {
      first_ = first;
      src_allocation_ = reads.allocation();
      dst_allocation_ = writes.allocation();
    }
    src_allocation_ = src_allocation_ == reads.allocation() ? src_allocation_ : nullptr;
    dst_allocation_ = dst_allocation_ == writes.allocation() ? dst_allocation_ : nullptr;
    if (first == first_ + together_.size()) {
      together_ = all.stretch(first_, end - first_);
      return;
    }
    if (apart_.empty()) {
      copy_out(together_);
    }
    copy_out(all.stretch(first, end - first));
  }

  [[nodiscard]] piece_range pieces() const {
    return apart_.empty() ? together_ : std::span(apart_);
  }

  [[nodiscard]] leg leg_of(side memory, side lead) const {
    const bool one_allocation = memory == side::src ? !src.on_gpu() || src_allocation_ != nullptr
                                                    : !dst.on_gpu() || dst_allocation_ != nullptr;
    return {pieces(), memory, lead, one_allocation};
  }

  route way;
  place src;
  place dst;

 private:
  void copy_out(piece_range more) {
    for (const piece part : more) {
      apart_.push_back(part);
    }
  }

  /// The pieces are copied out only once some in between go another way.
  std::ptrdiff_t first_ = 0;
  piece_range together_;
  std::vector<piece> apart_;
  /// Null once the pieces lie in more than one.
  const std::byte* src_allocation_ = nullptr;
  const std::byte* dst_allocation_ = nullptr;
};

std::vector<convoy> sort_into_convoys(piece_range pieces, operation& call) {
  locator reads(call.gpu(), side::src, call.captured_stream());
  locator writes(call.gpu(), side::dst, call.captured_stream());
  const auto route_of = [&](const place& src, const place& dst, const shape* strided) {
    return choose_route(src, dst, strided, call.capturing(), current_tuning().pinned);
  };
  std::vector<convoy> convoys;
  if (const series* all = pieces.whole_series()) {
    const std::optional<place> src = reads.find_whole(*all);
    const std::optional<place> dst = writes.find_whole(*all);
    if (src && dst) {
      convoys.emplace_back(route_of(*src, *dst, all->strided), *src, *dst)
          .add(pieces, 0, all->count, reads, writes);
      return convoys;
    }
  }
  for (std::ptrdiff_t first = 0; first < pieces.size();) {
    const piece leader = pieces[first];
    const place src = reads.find(leader);
    const place dst = writes.find(leader);
    const route way = route_of(src, dst, leader.strided);
    const auto follows = [&](const piece& next) {
      return next.strided == leader.strided && reads.same_again(next) && writes.same_again(next);
    };
    std::ptrdiff_t end = first + 1;
    while (end < pieces.size() && follows(pieces[end])) {
      ++end;
    }
    const auto known = std::ranges::find_if(convoys, [&](const convoy& each) {
      return each.way == way && each.src == src && each.dst == dst;
    });
    (known != convoys.end() ? *known : convoys.emplace_back(way, src, dst))
        .add(pieces, first, end, reads, writes);
    first = end;
  }
  return convoys;
}

void queue_on_stream(const convoy& all, operation& call) {
  const auto queue = [&](cudaStream_t stream) {
    // The link punishes scattered accesses far more than GPU memory does, so the host side leads.
    gpu_copier copier(stream, {.kernels = all.way == route::direct,
                               .crosses_link = all.src.on_gpu() != all.dst.on_gpu(),
                               .lead = all.src.on_gpu() ? side::dst : side::src});
    for (const piece part : all.pieces()) {
      copier.add(part);
    }
    copier.flush();
  };
  if (all.way == route::dma) {
    queue(call.stream_for_dma());
  } else {
    call.on_device(working_device(all.src, all.dst), queue);
  }
}

void run_staged(const convoy& all) {
  const bool up = all.way == route::staged_up;
  const side host_side = up ? side::src : side::dst;
  const int device = working_device(all.src, all.dst);
  const device_scope scope(device);
  if (!up) {
    prefault_destinations(all.pieces(), device);
  }
  leg on_host = all.leg_of(host_side, host_side);
  const std::ptrdiff_t bytes = on_host.bytes();
  stage(up ? direction::up : direction::down, host_memory_end(std::move(on_host)),
        device_memory_end(all.leg_of(opposite(host_side), host_side)), bytes);
}

void run_relayed(const convoy& all) {
  leg reader = all.leg_of(side::src, side::dst);
  const std::ptrdiff_t bytes = reader.bytes();
  relay(device_memory_end(std::move(reader)), all.src.device,
        device_memory_end(all.leg_of(side::dst, side::dst)), all.dst.device, bytes);
}

void run(const convoy& all, operation& call) {
  if (logging()) {
    log_route(name_of(all.way), name_of(all.src), name_of(all.dst), all.pieces());
  }
  const profiler_range shown(name_of(all.way));
  switch (all.way) {
    case route::direct:
    case route::dma: queue_on_stream(all, call); break;
    case route::peer:
      for (const piece part : all.pieces()) {
        call.gpu().copy_peer(part, all.src.device, all.dst.device, call.stream_for_dma());
      }
      break;
    case route::cpu: copy_with_workers(all.pieces(), call.gpu().current_device()); break;
    case route::staged_up:
    case route::staged_down: run_staged(all); break;
    case route::relay: run_relayed(all); break;
  }
}

/// Sends one contiguous piece with a single driver call, where that is the fastest way. This is
/// the path of most small copies, so it allocates nothing.
bool try_single_call(const piece& part, operation& call) {
  const place src = locator(call.gpu(), side::src, call.captured_stream()).find(part);
  const place dst = locator(call.gpu(), side::dst, call.captured_stream()).find(part);
  const tuning& limits = current_tuning();
  const route way = choose_route(src, dst, nullptr, call.capturing(), limits.pinned);
  // Without workers, the driver's own download is as fast as the ring's.
  const bool small = !src.partly_pinned && !dst.partly_pinned &&
                     (way == route::staged_up || way == route::staged_down) &&
                     ((way == route::staged_up ? part.bytes < limits.smallest_staged
                                               : part.bytes < limits.smallest_staged_download ||
                                                     workers_for(src.device).threads() == 1) ||
                      call.gpu().properties(working_device(src, dst)).uses_host_page_tables);
  if (!small && way != route::direct && way != route::dma) {
    return false;
  }
  call.involve(src);
  call.involve(dst);
  // The driver may read a pageable source at once, ahead of the work that is still writing it.
  if (way == route::staged_up) {
    call.drain();
  }
  try {
    call.gpu().copy(part.src, part.dst, static_cast<std::size_t>(part.bytes),
                    call.stream_for_dma());
  } catch (const cuda_error& failure) {
    // The range starts in pageable memory and runs into pinned.
    if (small && failure.code() == cudaErrorInvalidValue) {
      return false;
    }
    throw;
  }
  if (logging()) {
    log_route(small ? "driver" : name_of(way), name_of(src), name_of(dst), part);
  }
  return true;
}

}  // namespace

void execute(piece_range pieces, operation& call) {
  if (pieces.size() == 1 && pieces[0].strided == nullptr && try_single_call(pieces[0], call)) {
    return;
  }
  std::vector<convoy> convoys = sort_into_convoys(pieces, call);
  for (const convoy& each : convoys) {
    call.involve(each.src);
    call.involve(each.dst);
    if (each.way == route::peer || each.way == route::relay) {
      call.refuse_capture("a copy between two GPUs");
    }
  }
  // What goes on the stream goes first, and overlaps the rest.
  const auto off_stream = std::ranges::partition(convoys, runs_on_stream, &convoy::way);
  if (!off_stream.empty()) {
    call.drain();
  }
  for (const convoy& each : convoys) {
    run(each, call);
  }
}

}  // namespace ferry::detail
