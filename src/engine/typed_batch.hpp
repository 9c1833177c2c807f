#pragma once

#include "engine/conversion.hpp"
#include "engine/operation.hpp"
#include "plan/copy_list.hpp"
#include "plan/leg.hpp"

#include <ferry/detail/operand.hpp>

#include <deque>
#include <memory>

namespace ferry::detail {

/// Bytes that the CPU reaches by calls rather than by addresses, as a file's. A layout over a
/// store counts from `unreal_address()`.
class byte_store {
 public:
  virtual ~byte_store() = default;

  [[nodiscard]] virtual std::unique_ptr<host_end> open(leg positions) const = 0;
};

/// Elements whose type is known at run time.
struct typed_side {
  layout elements;
  dtype type;
  /// In the other byte order, which only a source may be.
  bool swapped = false;
  /// Null for memory.
  const byte_store* store = nullptr;
};

/// A batch whose pairs may also convert their elements, or have one side in a store.
class typed_batch {
 public:
  /// For pairs that need neither.
  [[nodiscard]] copy_list& plain() noexcept { return plain_; }

  /// @throws invalid_argument as `describe` does, or for a conversion that ferry lacks.
  void add(const typed_side& src, const typed_side& dst);

  /// Checks everything, and then copies.
  transfer run(cudaStream_t stream, completion until) const;

 private:
  /// The pairs that one pass of the engine can take. Their pieces have a real address on one side
  /// only, and walk their elements in the same order.
  struct group {
    conversion change;
    place src;
    place dst;
    const byte_store* src_store;
    const byte_store* dst_store;
    copy_list reads = {};
    copy_list writes = {};
  };

  void require_no_clashes() const;
  static void run_group(const group& pairs, backend& gpu);

  copy_list plain_;
  std::deque<group> groups_;
};

}  // namespace ferry::detail
