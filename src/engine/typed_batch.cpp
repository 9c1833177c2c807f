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
#include "system/checkpoint.hpp"

#include <ferry/error.hpp>
#include <ferry/file_view.hpp>

#include <fmt/format.h>

#include <algorithm>

namespace ferry::detail {
namespace {

/// Pinned memory gains nothing here, since the CPU handles every byte anyway.
place place_of(const layout& memory, const byte_store* store, side which) {
  const place found = store == nullptr ? locate(memory, which) : place();
  return found.on_gpu() ? found : place();
}

operand operand_of(const typed_side& given) {
  return {.elements = given.elements,
          .is_indexed = given.positions.has_value(),
          .positions = given.positions.value_or(std::span<const std::int64_t>())};
}

/// One side of `both`, with that side's strides on both.
void add_half(const box& both, std::byte* data, std::ptrdiff_t element_bytes, side which,
              copy_list& list) {
  const std::ptrdiff_t offset = both.offset(which);
  shape form{.run = element_bytes};
  for (const axis& each : both.form.axes()) {
    form.push({each.extent, each.stride(which), each.stride(which)});
  }
  list.add(data, data, {offset, offset, merged(form)});
}

class counting_end final : public host_end {
 public:
  counting_end(std::unique_ptr<host_end> inner, std::atomic<std::size_t>& moved)
      : inner_(std::move(inner)), moved_(moved) {}

  [[nodiscard]] int most_threads() const noexcept override { return inner_->most_threads(); }

  void move(byte_range range, std::byte* wire, stores kind) const override {
    inner_->move(range, wire, kind);
    moved_.fetch_add(static_cast<std::size_t>(range.count), std::memory_order_relaxed);
  }

 private:
  std::unique_ptr<host_end> inner_;
  std::atomic<std::size_t>& moved_;
};

}  // namespace

typed_side dense_side(const void* data, dtype type, std::span<const std::ptrdiff_t> extents) {
  return {region::dense(erase_pointer(data), static_cast<std::ptrdiff_t>(size_of(type)), extents),
          type};
}

void typed_batch::add(const operand& src, const operand& dst) {
  if (src.array != nullptr || dst.array != nullptr) {
    throw invalid_argument(
        "ferry: a cuda_array cannot be in a batch or be filled from a file; copy it on its own, "
        "from memory");
  }
  if (const stored_form* stored = src.stored) {
    add_apart(src, dst,
              {{stored->type, stored->read_as, stored->swapped}, {}, {}, stored->store, nullptr});
  } else if (const auto dense = describe_if_dense(src, dst); !dense) {
    require_whole_arrays(src, dst);
    describe(src, dst, plain_);
  } else if (dense->bytes != 0) {
    plain_.add(*dense);
  }
}

void typed_batch::add(const typed_side& src, const typed_side& dst) {
  const conversion change{src.type, dst.type, src.swapped};
  if (change.changes_bytes() || src.store != nullptr || dst.store != nullptr) {
    add_apart(operand_of(src), operand_of(dst), {change, {}, {}, src.store, dst.store});
  } else {
    add(operand_of(src), operand_of(dst));
  }
}

void typed_batch::add_apart(const operand& src, const operand& dst, group_key key) {
  key.change.require_possible();
  require_whole_arrays(src, dst);
  std::vector<std::pair<place, place>> places;
  for_each_block(src, dst, [&](const layout& read, const layout& written) {
    const auto& [from, to] = places.emplace_back(place_of(read, key.src_store.get(), side::src),
                                                 place_of(written, key.dst_store.get(), side::dst));
    if (from.on_gpu() && to.on_gpu()) {
      throw invalid_argument(fmt::format(
          "ferry: {} becomes {} on the CPU, so one side must be on the host; convert GPU memory "
          "with a kernel of your own",
          name_of(key.change.from), name_of(key.change.to)));
    }
  });
  auto next = places.begin();
  for_each_block(src, dst, [&](const layout& read, const layout& written) {
    std::tie(key.src, key.dst) = *next++;
    // The wire follows the store, or else the host. A run of 0 keeps the axes apart from the
    // elements.
    shape loops = shape_of(read, written);
    loops.run = 0;
    const bool dst_leads = key.dst_store != nullptr || key.src.on_gpu();
    const box both = ordered_by(loops, dst_leads ? side::dst : side::src);
    const auto known = std::ranges::find(groups_, key, &group::key);
    group& pairs = known != groups_.end() ? *known : groups_.emplace_back(group{key});
    add_half(both, read.data, read.element_bytes, side::src, pairs.reads);
    add_half(both, written.data, written.element_bytes, side::dst, pairs.writes);
  });
}

void typed_batch::require_no_clashes() const {
  if (groups_.empty()) {
    require_no_clash(plain_);
    return;
  }
  std::vector<std::span<const piece>> reads{plain_.pieces()};
  std::vector<std::span<const piece>> writes{plain_.pieces()};
  for (const group& each : groups_) {
    if (each.key.src_store == nullptr) {
      reads.push_back(each.reads.pieces());
    }
    if (each.key.dst_store == nullptr) {
      writes.push_back(each.writes.pieces());
    }
  }
  require_no_clash(reads, writes);
}

std::size_t typed_batch::stored_bytes() const {
  std::ptrdiff_t total = 0;
  for (const group& each : groups_) {
    for (const piece& part : each.reads.pieces()) {
      total += each.key.src_store != nullptr ? part.bytes : 0;
    }
    for (const piece& part : each.writes.pieces()) {
      total += each.key.dst_store != nullptr ? part.bytes : 0;
    }
  }
  return static_cast<std::size_t>(total);
}

void typed_batch::run_group(const group& all, backend& gpu, std::atomic<std::size_t>& stored_done) {
  const group_key& pairs = all.key;
  const std::span<const piece> reads = all.reads.pieces();
  const std::span<const piece> writes = all.writes.pieces();
  const auto open_on_host = [&](leg positions, const auto& store) -> std::unique_ptr<host_end> {
    if (store == nullptr) {
      return std::make_unique<host_memory_end>(std::move(positions));
    }
    return std::make_unique<counting_end>(store->open(std::move(positions)), stored_done);
  };
  leg reader(reads, side::src, std::nullopt, !pairs.src.on_gpu());
  leg writer(writes, side::dst, std::nullopt, !pairs.dst.on_gpu());
  const int device = pairs.src.on_gpu() || pairs.dst.on_gpu() ? working_device(pairs.src, pairs.dst)
                                                              : gpu.current_device();
  const device_scope scope(device);
  const bool crosses = pairs.src.on_gpu() || pairs.dst.on_gpu();
  const char* how = pairs.change.changes_bytes() ? "converted" : crosses ? "staged" : "cpu";
  const profiler_range shown(how);
  if (logging()) {
    log_route(how, pairs.src_store != nullptr ? "file" : name_of(pairs.src),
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

transfer typed_batch::run(cudaStream_t stream, completion until,
                          const progress_function& progress) const {
  require_no_clashes();
  operation call(stream, until);
  call.refuse_capture_if_waiting();
  for (const group& each : groups_) {
    call.involve(each.key.src);
    call.involve(each.key.dst);
  }
  if (!groups_.empty()) {
    call.drain();
  }
  execute(plain_.pieces(), call);
  std::atomic<std::size_t> done = 0;
  const std::size_t total = progress ? stored_bytes() : 0;
  std::optional<checkpoint> reporter;
  if (progress) {
    reporter.emplace([&] { progress(done, total); });
  }
  for (const group& each : groups_) {
    run_group(each, call.gpu(), done);
  }
  if (progress) {
    reporter.reset();
    progress(total, total);
  }
  return call.finish();
}

}  // namespace ferry::detail
