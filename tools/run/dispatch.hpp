#pragma once

#include "driver/copy_call.hpp"

// The preloaded library's decisions. It is in every process of a run, so it has no constructor,
// uses no C++ runtime, and loads nothing until a copy comes.
namespace ferry::tools {

/// Whether ferry has made the copy. If not, the driver must. Its stream is never handle 0.
[[nodiscard]] bool try_to_accelerate(const copy_call& call) noexcept;

/// 0 for a context that the engine has not used.
[[nodiscard]] std::uint64_t engine_id_of(CUcontext context) noexcept;
void forget_context(std::uint64_t id) noexcept;

/// Whether this thread is inside ferry, whose own calls are never intercepted.
[[nodiscard]] bool inside_ferry() noexcept;

}  // namespace ferry::tools
