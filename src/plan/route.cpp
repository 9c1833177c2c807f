#include "plan/route.hpp"

namespace ferry::detail {
namespace {

std::ptrdiff_t contiguous_run(const shape& form, side which) {
  return with_dense_side(ordered_by(form, which).form, opposite(which)).run;
}

route across_link(const place& host, side host_side, const shape* strided, bool capturing,
                  const route_limits& limits) {
  const route staged = host_side == side::src ? route::staged_up : route::staged_down;
  if (host.kind == memory_kind::pageable) {
    return staged;
  }
  if (strided == nullptr || capturing) {
    return host.kernel_visible ? route::direct : route::dma;
  }
  const std::ptrdiff_t shortest =
      host_side == side::src ? limits.shortest_direct_read : limits.shortest_direct_write;
  const bool suits_kernel =
      strided->run >= shortest ||
      (strided->run % 4 == 0 && contiguous_run(*strided, host_side) >= shortest);
  return host.kernel_visible && suits_kernel ? route::direct : staged;
}

}  // namespace

std::string_view name_of(route way) noexcept {
  switch (way) {
    case route::cpu: return "cpu";
    case route::direct: return "direct";
    case route::dma: return "dma";
    case route::peer: return "peer";
    case route::staged_up: return "staged up";
    case route::staged_down: return "staged down";
    case route::relay: return "relay";
  }
  return "";
}

route choose_route(const place& src, const place& dst, const shape* strided, bool capturing,
                   const route_limits& limits) noexcept {
  if (src.on_gpu() != dst.on_gpu()) {
    return src.on_gpu() ? across_link(dst, side::dst, strided, capturing, limits)
                        : across_link(src, side::src, strided, capturing, limits);
  }
  if (!src.on_gpu()) {
    const bool both_pinned = src.kind == memory_kind::pinned && dst.kind == memory_kind::pinned;
    return capturing && both_pinned ? route::dma : route::cpu;
  }
  const bool two_gpus = src.kind == memory_kind::device && dst.kind == memory_kind::device &&
                        src.device != dst.device;
  if (!two_gpus) {
    return route::direct;
  }
  return strided == nullptr ? route::peer : route::relay;
}

int working_device(const place& src, const place& dst) noexcept {
  if (dst.kind == memory_kind::device) {
    return dst.device;
  }
  return src.on_gpu() ? src.device : dst.device;
}

}  // namespace ferry::detail
