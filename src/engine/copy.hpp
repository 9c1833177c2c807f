#pragma once

#include "engine/executor.hpp"

namespace ferry::detail {

/// The plan for a copy in that order, on this machine.
[[nodiscard]] copy_plan plan_copy(const copy_description& copy, const stream_order& order);

/// Plans a copy and runs it. Every public copy but the smallest comes through here.
transfer copy(const copy_description& copy, cudaStream_t stream, completion until,
              const progress_function& progress = nullptr);

/// Does the CPU's share of a copy and queues the rest, for a caller that will wait for the stream.
void start_copy(const operand& src, const operand& dst, cudaStream_t stream);
/// The same for a copy without compressed arrays.
void start_copy(const copy_description& copy, cudaStream_t stream);

}  // namespace ferry::detail
