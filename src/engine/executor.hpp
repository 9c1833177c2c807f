#pragma once

#include "engine/compressed_access.hpp"
#include "engine/feeder.hpp"
#include "engine/stream_order.hpp"
#include "plan/copy_plan.hpp"

#include <functional>

// The last stage of a copy. It runs a plan's steps, and chooses no route, except that staging
// stands in for a copy that the driver turns out to be unable to make.
namespace ferry::detail {

/// Gets the bytes that have been read from files, or written to them.
using progress_function = std::function<void(std::size_t done, std::size_t total)>;

/// Runs `plan` in the order of a stream. The caller ends `order` afterwards. `compressed` comes
/// from `open_compressed`.
void execute(const copy_plan& plan, stream_order& order, compressed_access* compressed = nullptr,
             const progress_function& progress = nullptr);

/// The same for the plan of `jobs`, but steps that need the CPU are left to feeders where they can
/// be, and their jobs are added there. After a failure, wait for the stream and then abandon those.
void execute_async(const feeder_jobs& jobs, stream_order& order, compressed_access* compressed);

/// Runs a plan of staged steps, for a caller that has itself waited for all earlier work.
void execute_staged(const copy_plan& plan, dma_backend& gpu);

/// Prints the step, if `FERRY_LOG` asks for that.
void log_step(const copy_step& step);

}  // namespace ferry::detail
