#include "memory/pinned_budget.hpp"

#include "system/byte_size.hpp"
#include "system/settings.hpp"
#include "system/topology.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <atomic>
#include <utility>

namespace ferry::detail {
namespace {

std::atomic<std::size_t> total_taken = 0;

}  // namespace

std::optional<pinned_reservation> pinned_reservation::take(std::size_t bytes) {
  std::size_t before = total_taken.load();
  do {
    if (bytes > limit() - before) {
      return std::nullopt;
    }
  } while (!total_taken.compare_exchange_weak(before, before + bytes));
  return pinned_reservation(bytes);
}

std::size_t pinned_reservation::limit() {
  static const std::size_t bytes = current_settings().pinned_limit.value_or(usable_memory() / 2);
  return bytes;
}

std::size_t pinned_reservation::taken() noexcept { return total_taken.load(); }

void pinned_reservation::refuse(std::size_t bytes) {
  throw out_of_memory(fmt::format(
      "ferry: pinning {} ({} bytes) would pass the pinned budget of {}, of which {} is in use; "
      "release pinned memory, raise FERRY_PINNED_LIMIT, or use ordinary memory, which "
      "ferry::copy moves nearly as fast",
      format_byte_size(bytes), bytes, format_byte_size(limit()), format_byte_size(taken())));
}

pinned_reservation::pinned_reservation(pinned_reservation&& other) noexcept
    : bytes_(std::exchange(other.bytes_, 0)) {}

pinned_reservation& pinned_reservation::operator=(pinned_reservation&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

pinned_reservation::~pinned_reservation() { total_taken -= bytes_; }

}  // namespace ferry::detail
