#pragma once

#include "backend/backend.hpp"

#include <memory>

namespace ferry::detail {

/// @throws no_device without a GPU and a driver.
[[nodiscard]] std::unique_ptr<backend> make_cuda_backend();

}  // namespace ferry::detail
