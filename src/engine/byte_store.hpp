#pragma once

#include "engine/ends.hpp"
#include "plan/leg.hpp"

#include <memory>

namespace ferry::detail {

/// Bytes that the CPU reaches by calls rather than by addresses, as a file's. A layout over a
/// store counts from `unreal_address()`.
class byte_store {
 public:
  virtual ~byte_store() = default;

  [[nodiscard]] virtual std::unique_ptr<host_end> open(leg positions) const = 0;
};

}  // namespace ferry::detail
