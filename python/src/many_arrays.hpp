#pragma once

#include "array_view.hpp"

#include <string_view>

// Work on whole lists of arrays. For a small array, a step in Python costs more than its copy.
namespace ferry::python {

/// Views of row-major memory, each of which keeps its owner alive. The lists have one length.
[[nodiscard]] std::vector<array_view> dense_views(const std::vector<std::uintptr_t>& addresses,
                                                  const std::vector<std::string_view>& dtypes,
                                                  const std::vector<extents>& shapes,
                                                  const nb::list& owners);

/// New arrays on `device`, with the types and shapes of `models`.
[[nodiscard]] std::vector<array_view> new_device_arrays(
    const std::vector<const array_view*>& models, int device);

[[nodiscard]] bool any_pinned(const std::vector<const array_view*>& views);

}  // namespace ferry::python
