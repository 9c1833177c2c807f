#pragma once

#include "system/worker_pool.hpp"

namespace ferry::detail {

/// The workers next to a device.
[[nodiscard]] worker_pool& workers_for(int device);

}  // namespace ferry::detail
