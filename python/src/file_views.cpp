#include "file_views.hpp"

#include "array_view.hpp"
#include "gil.hpp"
#include "io/contents.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <utility>

namespace ferry::python {
namespace {

using namespace nb::literals;

/// The descriptor lets Python parse the very file that the view reads, even if another file has
/// taken its name since.
std::pair<array_view, int> open_bytes(const nb::bytes& encoded) {
  const std::string path(encoded.c_str(), encoded.size());
  std::shared_ptr<const detail::input_file> file;
  without_gil([&] { file = std::make_shared<const detail::input_file>(path); });
  const detail::stored_array all{.info = {"", dtype::uint8, {file->size()}}, .source = file};
  return {array_view{all.as_source(), true}, file->number()};
}

array_view retyped(array_view whole, std::ptrdiff_t offset, std::string_view name,
                   const extents& shape, const std::optional<extents>& strides, bool swapped) {
  detail::typed_array& part = whole.side;
  part.type = dtype_named(name);
  part.swapped = swapped && size_of(part.type) > 1;
  if (part.is_memory()) {
    part.elements = layout_at(part.elements.data + offset, part.type, shape, strides);
    return whole;
  }
  part.stored.offset += static_cast<std::uint64_t>(offset);
  part.compressed.offset += static_cast<std::size_t>(offset);
  part.elements = detail::dense_array(nullptr, part.type, shape).elements;
  if (strides) {
    part.elements.strides = *strides;
  }
  return whole;
}

std::pair<std::uintptr_t, std::uint64_t> location_of(const array_view& array) {
  const detail::typed_array& side = array.side;
  if (side.is_memory()) {
    return {0, reinterpret_cast<std::uintptr_t>(side.elements.data)};
  }
  if (side.compressed.store != nullptr) {
    return {reinterpret_cast<std::uintptr_t>(side.compressed.store.get()), side.compressed.offset};
  }
  return {reinterpret_cast<std::uintptr_t>(side.stored.file.get()), side.stored.offset};
}

}  // namespace

void bind_file_views(nb::module_& core) {
  core.def("open_bytes", open_bytes);
  core.def("retyped", retyped, "whole"_a, "offset"_a, "dtype"_a, "shape"_a,
           "strides"_a = nb::none(), "swapped"_a = false);
  core.def("location_of", location_of);
}

}  // namespace ferry::python
