#pragma once

#include "backend/dma_backend.hpp"
#include "engine/packer.hpp"
#include "plan/tuning.hpp"

namespace ferry::detail {

enum class direction : unsigned char { up, down };

/// Moves `bytes` between the host and the current device, through its pinned ring, and waits for
/// them. Earlier work on both sides must have ended. Even after a failure, no thread and no DMA
/// touches either side once this returns.
void run_staged(direction way, const host_packer& host, const device_packer& device,
                std::ptrdiff_t bytes, dma_backend& gpu, const tuning& limits);

}  // namespace ferry::detail
