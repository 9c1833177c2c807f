#pragma once

#include "system/topology.hpp"

#include <functional>

namespace ferry::detail {

/// Starts a detached thread on `cpus`, which takes none of the process's signals. False if the
/// process may have no more threads.
[[nodiscard]] bool start_thread(const char* name, const cpu_list& cpus,
                                const std::function<void()>& body) noexcept;

}  // namespace ferry::detail
