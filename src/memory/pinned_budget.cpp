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

std::optional<budget_share> budget_share::take(std::size_t bytes) {
  std::size_t before = total_taken.load();
  do {
    if (bytes > limit() - before) {
      return std::nullopt;
    }
  } while (!total_taken.compare_exchange_weak(before, before + bytes));
  return budget_share(bytes);
}

std::size_t budget_share::limit() {
  static const std::size_t bytes = current_settings().pinned_limit.value_or(usable_memory() / 2);
  return bytes;
}

std::size_t budget_share::taken() noexcept { return total_taken.load(); }

void budget_share::refuse(std::size_t bytes) {
  throw out_of_memory(fmt::format(
      "ferry: pinning {} ({} bytes) would pass the pinned budget of {}, of which {} is in use; "
      "release pinned memory, raise FERRY_PINNED_LIMIT, or use ordinary memory, which "
      "ferry::copy moves nearly as fast",
      format_byte_size(bytes), bytes, format_byte_size(limit()), format_byte_size(taken())));
}

budget_share::budget_share(budget_share&& other) noexcept
    : bytes_(std::exchange(other.bytes_, 0)) {}

budget_share& budget_share::operator=(budget_share&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

budget_share::~budget_share() { total_taken -= bytes_; }

}  // namespace ferry::detail
