#pragma once

#include "engine/stream_order.hpp"
#include "memory/tile_log.hpp"
#include "plan/coded_chunks.hpp"

namespace ferry::detail {

/// Encodes the source of `step` on its GPU, and writes all of `log`.
///
/// If the log is `reserved` for a kernel, this only queues the work, and the log completes with it.
/// Otherwise it learns each chunk's size, grows the log by that, and completes it before returning.
void download_compressed(const copy_plan& plan, const copy_step& step, const coded_chunks& parts,
                         tile_log& log, bool reserved, stream_order& order);

}  // namespace ferry::detail
