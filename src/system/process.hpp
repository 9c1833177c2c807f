#pragma once

namespace ferry::detail {

/// Starts watching for a fork and for the program's exit. Call it after CUDA has started, so
/// that the exit is seen before CUDA's own teardown.
void watch_process();

/// Whether this is a child forked after `watch_process`. It has no workers, rings or CUDA.
[[nodiscard]] bool in_forked_child() noexcept;

/// Whether CUDA is out of reach, after a fork or during exit. What is held is then left as it is.
[[nodiscard]] bool past_cleanup() noexcept;

}  // namespace ferry::detail
