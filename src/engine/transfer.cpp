#include "backend/handles.hpp"

#include <ferry/transfer.hpp>

#include <utility>

namespace ferry {

transfer::transfer() noexcept = default;

transfer::transfer(std::unique_ptr<detail::owned_event> end) noexcept : end_(std::move(end)) {}

transfer::transfer(transfer&& other) noexcept = default;

transfer& transfer::operator=(transfer&& other) noexcept {
  if (this != &other) {
    wait_quietly();
    end_ = std::move(other.end_);
  }
  return *this;
}

transfer::~transfer() { wait_quietly(); }

bool transfer::done() const {
  return end_ == nullptr || !end_->home().exists() || end_->home().gpu().done(end_->get());
}

void transfer::wait() const {
  if (end_ != nullptr && end_->home().exists()) {
    end_->home().gpu().synchronize(end_->get());
  }
}

void transfer::wait_quietly() const noexcept {
  if (end_ != nullptr && end_->home().alive()) {
    detail::ignore_errors([this] { wait(); });
  }
}

}  // namespace ferry
