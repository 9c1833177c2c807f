#pragma once

#include <ferry/detail/config.hpp>

#include <memory>
#include <utility>

namespace ferry::detail {

/// Something that the library releases when its owner lets go of it.
class FERRY_API resource {
 public:
  resource() = default;
  resource(const resource&) = delete;
  resource& operator=(const resource&) = delete;
  virtual ~resource() = default;
};

/// A plain `Handle` with the resource behind it. Moving leaves a default handle behind.
template <class Handle>
class owned {
 public:
  owned() = default;
  owned(Handle handle, std::unique_ptr<resource> owner) noexcept
      : handle_(std::move(handle)), owner_(std::move(owner)) {}
  owned(owned&& other) noexcept
      : handle_(std::exchange(other.handle_, {})), owner_(std::move(other.owner_)) {}
  owned& operator=(owned&& other) noexcept {
    handle_ = std::exchange(other.handle_, {});
    owner_ = std::move(other.owner_);
    return *this;
  }
  ~owned() = default;

  const Handle& operator*() const noexcept { return handle_; }
  const Handle* operator->() const noexcept { return &handle_; }

  /// Keeps the resource and describes it with another handle.
  template <class Other>
  [[nodiscard]] owned<Other> as(Other handle) && noexcept {
    handle_ = {};
    return {std::move(handle), std::move(owner_)};
  }

 private:
  Handle handle_{};
  std::unique_ptr<resource> owner_;
};

}  // namespace ferry::detail
