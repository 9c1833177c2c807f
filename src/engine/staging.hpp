#pragma once

#include "engine/ends.hpp"

namespace ferry::detail {

enum class direction : unsigned char { up, down };

/// Moves `bytes` between host memory and the current device, through its pinned ring, and waits
/// for them. Earlier work on both ends must have ended. Even after a failure, no thread and no
/// DMA touches either end once this returns.
void stage(direction way, const host_end& host, const device_end& device, std::ptrdiff_t bytes);

/// The same between two ends on GPUs, by way of a dense buffer on each.
void relay(const device_end& src, int src_device, const device_end& dst, int dst_device,
           std::ptrdiff_t bytes);

}  // namespace ferry::detail
