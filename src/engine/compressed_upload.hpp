#pragma once

#include "engine/compressed_access.hpp"
#include "engine/compressed_source.hpp"

namespace ferry::detail {

/// Whether all these arrays lie in pinned memory.
[[nodiscard]] bool gpu_can_fetch(std::span<const compressed_source> sources);

/// Brings the tiles that `step` needs to its GPU, and decodes them there. Tiles in pageable memory
/// are staged, which holds the caller unless there are `jobs` to add to.
void upload_compressed(const copy_plan& plan, const copy_step& step,
                       std::span<compressed_source> sources, stream_order& order,
                       const feeder_jobs* jobs);

}  // namespace ferry::detail
