#pragma once

#include <cstddef>

namespace ferry::detail {

/// Whether a `ferry::registration` pinned this address for the GPU only to read.
[[nodiscard]] bool is_registered_read_only(const std::byte* address);
[[nodiscard]] bool any_registered_read_only() noexcept;

}  // namespace ferry::detail
