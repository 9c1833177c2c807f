#include "pinned_range.hpp"

#include "gil.hpp"

#include <utility>

namespace ferry::python {

pinned_range::pinned_range(array_view array) : array_(std::move(array)) {
  const detail::owned_layout& elements = array_.side.elements;
  if (elements.bytes() == 0) {
    return;
  }
  const std::byte* low = elements.data;
  const std::byte* high = low + elements.element_bytes;
  for (std::size_t axis = 0; axis < elements.extents.size(); ++axis) {
    const std::ptrdiff_t reach = (elements.extents[axis] - 1) * elements.strides[axis];
    (reach < 0 ? low : high) += reach;
  }
  const pin_flags flags =
      pin_flags::portable | (array_.read_only ? pin_flags::read_only : pin_flags::none);
  without_gil([&] { pinned_ = registration(low, static_cast<std::size_t>(high - low), flags); });
}

void pinned_range::close() {
  // Another thread may close it too, once this one lets go of the GIL.
  const array_view kept = std::move(array_);
  registration pinned = std::exchange(pinned_, {});
  without_gil([&] { pinned = {}; });
}

}  // namespace ferry::python
