#include "dlpack.hpp"

#include "plan/dtypes.hpp"

#include <fmt/format.h>
#include <nanobind/ndarray.h>

#include <algorithm>

namespace ferry::python {
namespace {

using nb::dlpack::dltensor;

// DLPack's two owners of a tensor, from before version 1 and since.
struct legacy_owner {
  static constexpr const char* name = "dltensor";
  static constexpr const char* used_name = "used_dltensor";

  dltensor tensor;
  void* context = nullptr;
  void (*deleter)(legacy_owner*) = nullptr;
};

struct versioned_owner {
  static constexpr const char* name = "dltensor_versioned";
  static constexpr const char* used_name = "used_dltensor_versioned";
  static constexpr std::uint64_t read_only = 1;
  static constexpr std::uint64_t is_copy = 2;

  std::uint32_t major = 1;
  std::uint32_t minor = 1;
  void* context = nullptr;
  void (*deleter)(versioned_owner*) = nullptr;
  std::uint64_t flags = 0;
  dltensor tensor;
};

nb::dlpack::dtype code_of(const detail::dtype_info& facts) {
  return {static_cast<std::uint8_t>(facts.dlpack),
          static_cast<std::uint8_t>(8 * facts.bytes / facts.lanes),
          static_cast<std::uint16_t>(facts.lanes)};
}

template <class Owner>
void release(void* held) noexcept {
  if (auto* owner = static_cast<Owner*>(held); owner->deleter != nullptr) {
    owner->deleter(owner);
  }
}

template <class Owner>
array_view consume(nb::handle capsule, Owner& owner) {
  const dltensor& tensor = owner.tensor;
  const auto known = std::ranges::find(detail::all_dtypes(), tensor.dtype, code_of);
  if (known == detail::all_dtypes().end()) {
    throw nb::type_error(fmt::format("ferry: DLPack's type {} of {} bits and {} lanes is not one "
                                     "that ferry has; view the array as uint8",
                                     tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes)
                             .c_str());
  }
  std::optional<extents> strides;
  if (tensor.strides != nullptr) {
    strides.emplace(tensor.strides, tensor.strides + tensor.ndim);
    for (std::ptrdiff_t& stride : *strides) {
      stride = detail::wrapping_product(stride, known->bytes);
    }
  }
  const detail::owned_layout elements =
      layout_at(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, known->type,
                extents(tensor.shape, tensor.shape + tensor.ndim), strides);
  PyCapsule_SetName(capsule.ptr(), Owner::used_name);
  return {.side = {elements, known->type}, .owner = nb::capsule(&owner, release<Owner>)};
}

template <class Owner>
struct exported_tensor {
  Owner owner;
  std::shared_ptr<array_memory> memory;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};

template <class Owner>
nb::object wrap(Owner owner, const array_view& array, nb::dlpack::device where) {
  const detail::owned_layout& elements = array.side.elements;
  auto held = std::make_unique<exported_tensor<Owner>>(
      exported_tensor<Owner>{owner, array.memory, elements.extents, elements.strides});
  for (std::int64_t& stride : held->strides) {
    stride /= elements.element_bytes;
  }
  held->owner.tensor = {elements.data,
                        where,
                        static_cast<std::int32_t>(held->shape.size()),
                        code_of(detail::info_of_dtype(array.side.type)),
                        held->shape.data(),
                        held->strides.data(),
                        0};
  held->owner.context = held.get();
  held->owner.deleter = [](Owner* self) {
    delete static_cast<exported_tensor<Owner>*>(self->context);
  };
  PyObject* capsule = PyCapsule_New(&held->owner, Owner::name, [](PyObject* self) {
    // A consumer renames the capsule, and calls the deleter itself.
    if (PyCapsule_IsValid(self, Owner::name) != 0) {
      release<Owner>(PyCapsule_GetPointer(self, Owner::name));
    }
  });
  if (capsule == nullptr) {
    throw nb::python_error();
  }
  static_cast<void>(held.release());  // NOLINT(bugprone-unused-return-value): the capsule has it
  return nb::steal(capsule);
}

template <class Owner>
Owner* owner_in(nb::handle capsule) {
  return PyCapsule_IsValid(capsule.ptr(), Owner::name) != 0
             ? static_cast<Owner*>(PyCapsule_GetPointer(capsule.ptr(), Owner::name))
             : nullptr;
}

}  // namespace

array_view view_of_capsule(nb::handle capsule) {
  if (auto* owner = owner_in<legacy_owner>(capsule)) {
    return consume(capsule, *owner);
  }
  auto* owner = owner_in<versioned_owner>(capsule);
  if (owner == nullptr || owner->major != 1) {
    throw nb::type_error("ferry: __dlpack__ gave no unused capsule of DLPack 0 or 1");
  }
  array_view taken = consume(capsule, *owner);
  // What is written to a copy would be lost.
  taken.read_only = (owner->flags & (versioned_owner::read_only | versioned_owner::is_copy)) != 0;
  return taken;
}

nb::object capsule_of(const array_view& array, int device_type, int device_number, bool versioned,
                      bool is_copy) {
  const nb::dlpack::device where{device_type, device_number};
  if (!versioned) {
    return wrap(legacy_owner(), array, where);
  }
  versioned_owner owner;
  owner.flags = is_copy ? versioned_owner::is_copy : 0;
  return wrap(owner, array, where);
}

}  // namespace ferry::python
