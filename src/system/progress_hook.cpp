#include "system/progress_hook.hpp"

#include <utility>

namespace ferry::detail {
namespace {

thread_local progress_hook* innermost = nullptr;

}  // namespace

progress_hook::progress_hook(std::function<void()> visit)
    : visit_(std::move(visit)), outer_(std::exchange(innermost, this)) {}

progress_hook::~progress_hook() { innermost = outer_; }

progress_hook::suspended::suspended() noexcept : hidden_(std::exchange(innermost, nullptr)) {}

progress_hook::suspended::~suspended() { innermost = hidden_; }

void progress_hook::poll() {
  for (progress_hook* each = innermost; each != nullptr; each = each->outer_) {
    const auto now = std::chrono::steady_clock::now();
    if (now >= each->due_ && std::exchange(each->due_, now + period) != decltype(now)()) {
      const suspended not_again;
      each->visit_();
    }
  }
}

}  // namespace ferry::detail
