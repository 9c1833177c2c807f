#pragma once

#include "backend/backend.hpp"

#include <cstdint>
#include <exception>
#include <vector>

namespace ferry::detail {

/// @throws invalid_argument unless the device exists.
void require_device(int device);

/// Makes a device current, and restores the one before.
class device_scope {
 public:
  /// @throws invalid_argument unless the device exists.
  explicit device_scope(int device);
  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;
  ~device_scope();

 private:
  int restore_ = -1;
};

/// Runs cleanup where a failure has no one to go to. A CUDA fault is sticky, so the next call
/// reports it anyway.
template <class Cleanup>
bool attempt(Cleanup&& cleanup) noexcept {
  try {
    cleanup();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

/// The same for cleanup that is too costly to lose. It must have its effect in its last step.
template <class Cleanup>
bool attempt_twice(const Cleanup& cleanup) noexcept {
  return attempt(cleanup) || attempt(cleanup);
}

/// One life of a device, which `cudaDeviceReset` ends. What was made in an earlier life is gone,
/// and its handle may by now be someone else's.
class context {
 public:
  context() = default;

  /// That of the current device, which this starts if need be.
  [[nodiscard]] static context current();

  /// Those that have been started, by anyone in the process.
  [[nodiscard]] static std::vector<context> all_started();

  [[nodiscard]] int device() const noexcept { return device_; }

  /// False after a reset. Waits must still be made during exit, so they ask this.
  [[nodiscard]] bool exists() const;

  /// Also false after a fork and during exit, when nothing is released.
  [[nodiscard]] bool alive() const noexcept;

  /// Runs `release(backend)` on the device if the context is alive, and again if it throws, so it
  /// must release in its last step. False if both tries failed.
  template <class Release>
  bool clean_up(Release&& release) const noexcept {
    const auto on_device = [&] {
      const device_scope scope(device_);
      release(active_backend());
    };
    return !alive() || attempt_twice(on_device);
  }

  friend bool operator==(const context&, const context&) = default;

 private:
  context(int device, std::uint64_t id) : device_(device), id_(id) {}

  int device_ = -1;
  std::uint64_t id_ = 0;
};

}  // namespace ferry::detail
