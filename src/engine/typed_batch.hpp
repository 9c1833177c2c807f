#pragma once

#include "engine/byte_store.hpp"
#include "engine/conversion.hpp"
#include "engine/operation.hpp"
#include "plan/copy_list.hpp"
#include "plan/region.hpp"

#include <ferry/detail/operand.hpp>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace ferry::detail {

/// Elements whose type is known at run time.
struct typed_side {
  region elements;
  dtype type;
  /// In the other byte order, which only a source may be.
  bool swapped = false;
  /// Null for memory.
  std::shared_ptr<const byte_store> store = nullptr;
  /// Only these positions of the first axis.
  std::optional<std::span<const std::int64_t>> positions = std::nullopt;
};

/// Row-major memory.
[[nodiscard]] typed_side dense_side(const void* data, dtype type,
                                    std::span<const std::ptrdiff_t> extents);

/// Gets the bytes that have been read from stores, or written to them.
using progress_function = std::function<void(std::size_t done, std::size_t total)>;

/// A batch whose pairs may also convert their elements, or have one side in a store.
class typed_batch {
 public:
  /// For pairs that need neither.
  [[nodiscard]] copy_list& plain() noexcept { return plain_; }

  /// @throws invalid_argument as `describe` does, or for a conversion that ferry lacks.
  void add(const typed_side& src, const typed_side& dst);

  /// The same for anything but a CUDA array.
  void add(const operand& src, const operand& dst);

  /// Checks everything, and then copies.
  transfer run(cudaStream_t stream, completion until,
               const progress_function& progress = nullptr) const;

 private:
  /// What the pairs that one pass of the engine can take have in common.
  struct group_key {
    conversion change;
    place src;
    place dst;
    std::shared_ptr<const byte_store> src_store;
    std::shared_ptr<const byte_store> dst_store;

    friend bool operator==(const group_key&, const group_key&) = default;
  };

  /// Its pieces have a real address on one side only, and walk their elements in the same order.
  struct group {
    group_key key;
    copy_list reads = {};
    copy_list writes = {};
  };

  /// Adds a pair whose two sides are described apart. It finds the key's places itself.
  void add_apart(const operand& src, const operand& dst, group_key key);
  void require_no_clashes() const;
  [[nodiscard]] std::size_t stored_bytes() const;
  static void run_group(const group& all, backend& gpu, std::atomic<std::size_t>& stored_done);

  copy_list plain_;
  std::vector<group> groups_;
};

}  // namespace ferry::detail
