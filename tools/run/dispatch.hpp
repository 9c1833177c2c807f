#pragma once

#include "driver/copy_call.hpp"

// Decides, for each intercepted copy, whether ferry or the driver makes it. The preloaded library
// is in every process of a run, so it has no constructor, uses no C++ runtime, and loads the engine
// only when a large pageable copy arrives.
namespace ferry::tools {

/// Returns true if ferry has made the copy, and false if the caller must pass it to the driver. The
/// call's stream must be explicit: the caller resolves handle 0 to a default stream.
[[nodiscard]] bool try_to_accelerate(const copy_call& call) noexcept;

/// Returns the engine's id for `context`, or 0 if the engine has not used that context.
[[nodiscard]] std::uint64_t engine_id_of(CUcontext context) noexcept;
void forget_context(std::uint64_t id) noexcept;

/// Whether this thread is inside ferry, whose own calls are never intercepted.
[[nodiscard]] bool inside_ferry() noexcept;

}  // namespace ferry::tools
