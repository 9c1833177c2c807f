#pragma once

#include <ferry/detail/config.hpp>

#include <memory>

namespace ferry {
namespace detail {
class owned_event;
}  // namespace detail

/// A copy in flight. Its host memory is ferry's until it is done. The destructor waits.
class FERRY_API transfer {
 public:
  /// A transfer that is already done.
  transfer() noexcept;
  explicit transfer(std::unique_ptr<detail::owned_event> end) noexcept;
  transfer(transfer&& other) noexcept;
  /// Waits for the transfer that it replaces.
  transfer& operator=(transfer&& other) noexcept;
  /// Waits, but cannot report a failure: call `wait()` for that.
  ~transfer();

  /// @throws cuda_error if the copy, or earlier work on its stream, failed.
  [[nodiscard]] bool done() const;

  /// @throws cuda_error if the copy, or earlier work on its stream, failed.
  void wait() const;

 private:
  void wait_quietly() const noexcept;

  std::unique_ptr<detail::owned_event> end_;
};

}  // namespace ferry
