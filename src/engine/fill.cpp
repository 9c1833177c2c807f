#include "engine/execute.hpp"
#include "memory/locator.hpp"
#include "plan/clashes.hpp"
#include "plan/copy_list.hpp"
#include "plan/extents.hpp"
#include "system/byte_size.hpp"

#include <ferry/fill.hpp>

#include <algorithm>
#include <vector>

namespace ferry::detail {
namespace {

/// Copies a tile of repeated values over every run, which serves any value in any memory.
void fill_by_copy(std::byte* dst, shape form, std::span<const std::byte> value, operation& call) {
  constexpr std::ptrdiff_t cached_tile_bytes = 16 * kib;
  const std::ptrdiff_t tile_bytes =
      std::min(form.run, round_up(cached_tile_bytes, std::ssize(value)));
  std::vector<std::byte> tile;
  while (std::ssize(tile) < tile_bytes) {
    tile.insert(tile.end(), value.begin(), value.end());
  }
  for (axis& each : form.axes()) {
    each.src_stride = 0;
  }
  const std::ptrdiff_t tiles = form.run / tile_bytes;
  copy_list list;
  if (const std::ptrdiff_t rest = form.run % tile_bytes; rest != 0) {
    box ends{.dst_offset = tiles * tile_bytes, .form = form};
    ends.form.run = rest;
    list.add(tile.data(), dst, ends);
  }
  form.run = tile_bytes;
  form.push({tiles, 0, tile_bytes});
  list.add(tile.data(), dst, {.form = merged(form)});
  execute(list.pieces(), call);
  // The tile must outlive the copy.
  static_cast<void>(call.finish());
}

}  // namespace

void fill(const layout& dst, const void* value, cudaStream_t stream, completion until) {
  if (checked_bytes(dst, "destination") == 0) {
    return;
  }
  const box all = ordered_by(shape_of(dst), side::dst);
  require_distinct_destination(all.form);
  std::byte* first = dst.data + all.dst_offset;
  const std::span bytes(static_cast<const std::byte*>(value),
                        static_cast<std::size_t>(dst.element_bytes));
  operation call(stream, until);
  const place memory = locate(dst, side::dst, stream);
  if (!memory.on_gpu() || dst.element_bytes > longest_fill_value) {
    fill_by_copy(first, all.form, bytes, call);
    return;
  }
  call.involve(memory);
  call.run_kernel(memory.device,
                  [&](cudaStream_t queue) { call.gpu().fill(first, all.form, bytes, queue); });
}

}  // namespace ferry::detail
