#include "memory/compressed_store.hpp"

#include "plan/compressed_operands.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

namespace ferry::detail {

std::shared_ptr<const compressed_contents> compressed_store::contents() const {
  const std::scoped_lock lock(mutex_);
  return contents_;
}

void compressed_store::replace(std::shared_ptr<const compressed_contents> contents) noexcept {
  // The old contents are released after the lock, since that may call CUDA.
  const std::scoped_lock lock(mutex_);
  contents_.swap(contents);
}

compressed_position make_compressed(std::size_t bytes, dtype type) {
  if (array_number(bytes) != 0) {
    throw invalid_argument(fmt::format(
        "ferry: a compressed array holds less than 1 TiB, and this would hold {}; use several",
        format_byte_size(bytes)));
  }
  return {std::make_shared<compressed_store>(), bytes, type};
}

std::size_t stored_bytes_of(const compressed_store* store) {
  require_not_forked();
  const std::shared_ptr<const compressed_contents> held = store ? store->contents() : nullptr;
  if (held == nullptr) {
    return 0;
  }
  held->log->wait_until_complete();
  return held->offsets()[held->tiles] - held->offsets()[0] + held->tiles * sizeof(std::uint64_t);
}

}  // namespace ferry::detail
