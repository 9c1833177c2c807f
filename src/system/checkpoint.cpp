#include "system/checkpoint.hpp"

#include <utility>

namespace ferry::detail {
namespace {

thread_local checkpoint* innermost = nullptr;

}  // namespace

checkpoint::checkpoint(std::function<void()> visit)
    : visit_(std::move(visit)), outer_(std::exchange(innermost, this)) {}

checkpoint::~checkpoint() { innermost = outer_; }

checkpoint::held_off::held_off() noexcept : hidden_(std::exchange(innermost, nullptr)) {}

checkpoint::held_off::~held_off() { innermost = hidden_; }

void checkpoint::poll() {
  for (checkpoint* each = innermost; each != nullptr; each = each->outer_) {
    const auto now = std::chrono::steady_clock::now();
    if (now >= each->due_ && std::exchange(each->due_, now + period) != decltype(now)()) {
      const held_off not_again;
      each->visit_();
    }
  }
}

}  // namespace ferry::detail
