#pragma once

#include <ferry/dtype.hpp>

#include <optional>

namespace ferry::detail {

/// How elements change on their way. The default one leaves their bytes as they are.
struct conversion {
  dtype from = dtype::uint8;
  dtype to = dtype::uint8;
  /// The source's bytes are in the other byte order.
  bool swapped = false;

  [[nodiscard]] bool changes_bytes() const noexcept { return from != to || swapped; }

  /// Whether the types are equal, or both are floats of 16 bits or more.
  [[nodiscard]] bool is_possible() const noexcept;

  /// @throws invalid_argument unless it `is_possible`.
  void require_possible() const;

  friend auto operator<=>(const conversion&, const conversion&) = default;
};

/// The type that one of several arrays gets when the caller asks for floats of `float_type`.
/// Arrays of other types, such as a model's integer buffers, stay as they are.
///
/// @throws invalid_argument if `float_type` is another type, and no float.
[[nodiscard]] dtype type_among_several(dtype type, std::optional<dtype> float_type);

}  // namespace ferry::detail
