#pragma once

#include <concepts>

namespace ferry {

// Where a view's elements live. The space decides which code may index them; `copy` ignores it
// and asks the driver.

/// Unknown. Indexing compiles everywhere, and is the caller's responsibility.
struct anywhere {};
/// Ordinary host memory.
struct host_space {};
/// Page-locked host memory.
struct pinned_space {};
/// GPU memory. Only kernels may index it.
struct device_space {};
/// Managed memory, which the host and kernels may both index.
struct managed_space {};

namespace detail {

template <class Space>
concept space = std::same_as<Space, anywhere> || std::same_as<Space, host_space> ||
                std::same_as<Space, pinned_space> || std::same_as<Space, device_space> ||
                std::same_as<Space, managed_space>;

template <class Space>
concept host_accessible = !std::same_as<Space, device_space>;

}  // namespace detail
}  // namespace ferry
