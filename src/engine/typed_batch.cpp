#include "engine/typed_batch.hpp"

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

#include <ferry/error.hpp>

#include <fmt/core.h>

#include <algorithm>

namespace ferry::detail {
namespace {

/// Pinned memory gains nothing here, since the CPU handles every byte anyway.
place place_of(const typed_side& given, side which) {
  const place found = given.store == nullptr ? locate(given.elements, which) : place();
  return found.on_gpu() ? found : place();
}

/// One side of `both`, with that side's strides on both.
void add_half(const box& both, const layout& memory, side which, copy_list& list) {
  const std::ptrdiff_t offset = which == side::src ? both.src_offset : both.dst_offset;
  shape form{.run = memory.element_bytes};
  for (const axis& each : both.form.axes()) {
    form.push({each.extent, each.stride(which), each.stride(which)});
  }
  list.add(memory.data, memory.data, {offset, offset, merged(form)});
}

std::unique_ptr<host_end> open_on_host(leg positions, const byte_store* store) {
  return store != nullptr ? store->open(std::move(positions))
                          : std::make_unique<host_memory_end>(std::move(positions));
}

}  // namespace

void typed_batch::add(const typed_side& src, const typed_side& dst) {
  const conversion change{src.type, dst.type, src.swapped};
  if (!change.changes_bytes() && src.store == nullptr && dst.store == nullptr) {
    describe({src.elements}, {dst.elements}, plain_);
    return;
  }
  change.require_possible();
  checked_bytes(src.elements, "source");
  checked_bytes(dst.elements, "destination");
  region read(src.elements);
  region written(dst.elements);
  if (!read.match(written)) {
    refuse_shapes(read, written);
  }
  if (written.bytes() == 0) {
    return;
  }
  require_distinct_destination(shape_of(written));
  const place from = place_of(src, side::src);
  const place to = place_of(dst, side::dst);
  if (from.on_gpu() && to.on_gpu()) {
    throw invalid_argument(
        fmt::format("ferry: {} becomes {} on the CPU, so one side must be on the host; convert GPU "
                    "memory with a kernel of your own",
                    name_of(src.type), name_of(dst.type)));
  }
  // The wire follows the store, or else the host. A run of 0 keeps the axes apart from the
  // elements.
  shape loops = shape_of(read, written);
  loops.run = 0;
  const box both = ordered_by(loops, dst.store != nullptr || from.on_gpu() ? side::dst : side::src);
  const auto known = std::ranges::find_if(groups_, [&](const group& each) {
    return each.change == change && each.src == from && each.dst == to &&
           each.src_store == src.store && each.dst_store == dst.store;
  });
  group& pairs = known != groups_.end()
                     ? *known
                     : groups_.emplace_back(group{change, from, to, src.store, dst.store});
  add_half(both, read, side::src, pairs.reads);
  add_half(both, written, side::dst, pairs.writes);
}

void typed_batch::require_no_clashes() const {
  if (groups_.empty()) {
    require_no_clash(plain_);
    return;
  }
  std::vector<std::span<const piece>> reads{plain_.pieces()};
  std::vector<std::span<const piece>> writes{plain_.pieces()};
  for (const group& each : groups_) {
    if (each.src_store == nullptr) {
      reads.push_back(each.reads.pieces());
    }
    if (each.dst_store == nullptr) {
      writes.push_back(each.writes.pieces());
    }
  }
  require_no_clash(reads, writes);
}

void typed_batch::run_group(const group& pairs, backend& gpu) {
  const std::span<const piece> reads = pairs.reads.pieces();
  const std::span<const piece> writes = pairs.writes.pieces();
  leg reader(reads, side::src, std::nullopt, !pairs.src.on_gpu());
  leg writer(writes, side::dst, std::nullopt, !pairs.dst.on_gpu());
  const int device = pairs.src.on_gpu() || pairs.dst.on_gpu() ? working_device(pairs.src, pairs.dst)
                                                              : gpu.current_device();
  const device_scope scope(device);
  if (logging()) {
    log_route(pairs.change.changes_bytes() ? "converted" : "staged",
              pairs.src_store != nullptr ? "file" : name_of(pairs.src),
              pairs.dst_store != nullptr ? "file" : name_of(pairs.dst), reads);
  }
  if (!pairs.dst.on_gpu() && pairs.dst_store == nullptr) {
    prefault_destinations(writes, device);
  }
  if (pairs.src.on_gpu()) {
    const std::ptrdiff_t bytes = reader.bytes();
    stage(direction::down,
          *converting(open_on_host(std::move(writer), pairs.dst_store), side::dst, pairs.change),
          device_memory_end(std::move(reader)), bytes);
    return;
  }
  const std::ptrdiff_t bytes = writer.bytes();
  const auto source =
      converting(open_on_host(std::move(reader), pairs.src_store), side::src, pairs.change);
  if (pairs.dst.on_gpu()) {
    stage(direction::up, *source, device_memory_end(std::move(writer)), bytes);
  } else {
    move_with_workers(*source, *open_on_host(std::move(writer), pairs.dst_store), bytes, device);
  }
}

transfer typed_batch::run(cudaStream_t stream, completion until) const {
  require_no_clashes();
  operation call(stream, until);
  call.refuse_capture_if_waiting();
  for (const group& each : groups_) {
    call.involve(each.src);
    call.involve(each.dst);
  }
  if (!groups_.empty()) {
    call.drain();
  }
  execute(plain_.pieces(), call);
  for (const group& each : groups_) {
    run_group(each, call.gpu());
  }
  return call.finish();
}

}  // namespace ferry::detail
