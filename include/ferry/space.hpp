#pragma once

#include <concepts>

namespace ferry {

// Where a view's elements live. The space decides which code may index them; `copy` ignores it
// and asks the driver.

/// The space of memory whose kind is unknown. Indexing compiles on the host and in kernels, and the
/// caller must know that the memory can be reached there.
struct anywhere {};

/// The space of ordinary host memory.
struct host_space {};

/// The space of page-locked host memory.
struct pinned_space {};

/// The space of GPU memory. Only kernels may index it.
struct device_space {};

/// The space of managed memory, which the host and kernels may both index.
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
