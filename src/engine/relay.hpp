#pragma once

#include "backend/backend.hpp"
#include "engine/packer.hpp"
#include "plan/tuning.hpp"

namespace ferry::detail {

/// Moves `bytes` between two packers on GPUs, by way of a dense buffer on each of their `devices`,
/// and waits for them. Earlier work on both sides must have ended.
void run_relayed(const device_packer& src, const device_packer& dst, per_side<int> devices,
                 std::ptrdiff_t bytes, backend& gpu, const tuning& limits);

}  // namespace ferry::detail
