#pragma once

#include <ferry/detail/config.hpp>

#include <memory>

namespace ferry {
namespace detail {
class transfer_state;
}  // namespace detail

/// A copy in flight. Its host memory is ferry's until it is done. The destructor waits.
class FERRY_API transfer {
 public:
  /// A transfer that is already done.
  transfer() noexcept;
  explicit transfer(std::unique_ptr<detail::transfer_state> state) noexcept;
  transfer(transfer&& other) noexcept;
  /// Waits for the transfer that it replaces.
  transfer& operator=(transfer&& other) noexcept;
  /// Waits, but cannot report a failure: call `wait()` for that.
  ~transfer();

  /// @throws error as `wait` does, once the copy has failed.
  [[nodiscard]] bool done() const;

  /// @throws cuda_error if the copy, or earlier work on its stream, failed; file_error if its
  ///         file could not be read.
  void wait() const;

 private:
  std::unique_ptr<detail::transfer_state> state_;
};

}  // namespace ferry
