#pragma once

#include "backend/device_properties.hpp"

namespace ferry::detail {

[[nodiscard]] device_properties query_properties(int device);

}  // namespace ferry::detail
