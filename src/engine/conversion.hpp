#pragma once

#include "engine/ends.hpp"

#include <ferry/dtype.hpp>

#include <memory>

namespace ferry::detail {

/// How elements change on their way. Floats round to nearest, ties to even, as in NumPy and
/// PyTorch. A NaN stays a NaN.
struct conversion {
  dtype from;
  dtype to;
  /// The source's bytes are in the other order.
  bool swapped = false;

  [[nodiscard]] bool changes_bytes() const noexcept { return from != to || swapped; }

  /// @throws invalid_argument unless the types are equal, or both floats of 16 bits or more.
  void require_possible() const;

  /// Neither side need be aligned. It may overwrite `src`, but only if `swapped`. The thread
  /// must be in a `default_float_mode`.
  void apply(std::byte* src, std::byte* dst, std::size_t count) const noexcept;

  friend auto operator<=>(const conversion&, const conversion&) = default;
};

/// Wraps the host end of a copy's `host_side`, so that the wire carries the other side's type.
/// Every range that it is asked for must be whole elements.
[[nodiscard]] std::unique_ptr<host_end> converting(std::unique_ptr<host_end> inner, side host_side,
                                                   const conversion& change);

}  // namespace ferry::detail
