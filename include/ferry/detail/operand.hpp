#pragma once

#include <ferry/as_view.hpp>
#include <ferry/view.hpp>

#include <cuda_runtime_api.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <type_traits>

namespace ferry::detail {

/// A view without its types. It borrows the view's extents and strides.
struct layout {
  std::byte* data = nullptr;
  std::ptrdiff_t element_bytes = 0;
  std::span<const std::ptrdiff_t> extents = {};
  std::span<const std::ptrdiff_t> strides = {};
};

inline std::byte* erase_pointer(const void* data) noexcept {
  return static_cast<std::byte*>(const_cast<void*>(data));
}

template <class T, int Rank, class Space>
layout layout_of(const view<T, Rank, Space>& elements) noexcept {
  return {erase_pointer(static_cast<const void*>(elements.data())),
          sizeof(T),
          {elements.extents().data(), Rank},
          {elements.strides().data(), Rank}};
}

/// A row of a matrix whose rows lie apart: its address and its number of elements.
struct row_span {
  const void* data;
  std::ptrdiff_t size;
};

/// Gives `count` rows of a table, from `first` on.
using row_reader = void (*)(const void* table, std::ptrdiff_t first, std::ptrdiff_t count,
                            row_span* rows);

struct compressed_position;
struct stored_form;

/// One side of a copy. Apart from an index list, at most one kind of member after `elements` is in
/// use.
struct operand {
  layout elements;

  /// Rows that lie apart: `elements` gives only the extents.
  const void* row_table = nullptr;
  row_reader read_rows = nullptr;

  /// Only these positions of the first axis of `elements`.
  bool is_indexed = false;
  std::span<const std::int64_t> positions = {};

  /// A CUDA array: `elements` gives only the extents.
  cudaArray_t array = nullptr;
  int array_device = -1;

  /// A source in a file: `elements` gives only the extents and strides.
  const stored_form* stored = nullptr;

  /// In a compressed array: `elements` gives only the extents and strides.
  const compressed_position* compressed = nullptr;
};

/// Keeps what an `operand` borrows. Each type that `copy` takes specialises it, with an
/// `element_type` (const if it cannot be written) and `get()`.
template <class Container>
struct operand_holder;

template <viewable Container>
struct operand_holder<Container> {
  using element_type = typename view_of<Container>::element_type;

  explicit operand_holder(Container& container) : elements(ferry::as_view(container)) {}
  [[nodiscard]] operand get() const noexcept { return {layout_of(elements)}; }

  view_of<Container> elements;
};

template <class Container>
using holder_for = operand_holder<std::remove_reference_t<Container>>;

template <class Container>
using element_of = typename holder_for<Container>::element_type;

/// A span that `std::ranges` does not know as one, such as CCCL's. It frees nothing, and unlike an
/// array that holds its elements, it does not pass its constness on to them.
template <class Container>
concept span_like = std::is_trivially_destructible_v<Container> && requires(const Container& span) {
  { span.data() } -> std::same_as<typename Container::element_type*>;
};

/// Whether the elements outlive the call that gets this forwarded argument, as far as can be told.
template <class Container>
concept outlives_call =
    std::is_lvalue_reference_v<Container> || std::ranges::borrowed_range<Container> ||
    span_like<Container> ||
    !(std::ranges::range<Container> || requires(Container& owner) { owner.view(); });

/// Something whose elements `copy` can read.
template <class Container>
concept readable = requires { typename element_of<Container>; };

/// Something that `copy` can write the elements of `Src` to.
template <class Container, class Src>
concept writable_from = readable<Container> &&
                        std::same_as<std::remove_const_t<element_of<Src>>, element_of<Container>>;

}  // namespace ferry::detail
