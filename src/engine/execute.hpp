#pragma once

#include "engine/operation.hpp"
#include "plan/piece_range.hpp"

namespace ferry::detail {

/// Finds where each piece lives, and sends it by its route. The pieces must not clash.
void execute(piece_range pieces, operation& call);

/// Copies between a CUDA array and anything else.
void copy_with_array(const operand& src, const operand& dst, operation& call);

/// As `copy_async`, for a caller that will itself wait for the stream.
void start_copy(const operand& src, const operand& dst, cudaStream_t stream);

}  // namespace ferry::detail
