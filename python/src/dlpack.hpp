#pragma once

#include "array_view.hpp"

namespace ferry::python {

/// Takes over the tensor in a capsule from `__dlpack__`.
[[nodiscard]] array_view view_of_capsule(nb::handle capsule);

/// A capsule that shares the memory of one of ferry's own arrays.
[[nodiscard]] nb::object capsule_of(const array_view& array, int device_type, int device_number,
                                    bool versioned, bool is_copy);

}  // namespace ferry::python
