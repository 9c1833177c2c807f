#pragma once

#include "backend/handles.hpp"

#include <ferry/detail/buffer.hpp>

#include <array>
#include <memory>

namespace ferry::detail {

/// Streams, events and scratch memory of the current device that one copy has to itself.
///
/// A staged copy waits for the caller's stream and then runs here, where no other thread's work
/// can hold it up. Destruction waits for whatever is still queued.
class lane {
 public:
  static constexpr std::size_t stream_count = 2;
  static constexpr std::size_t event_count = 8;

  lane();
  lane(const lane&) = delete;
  lane& operator=(const lane&) = delete;
  ~lane();

  // These take turns, so any number will do.
  [[nodiscard]] cudaStream_t stream(std::size_t turn) const noexcept;
  [[nodiscard]] cudaEvent_t event(std::size_t turn) const noexcept;

  /// Device memory for the work on `stream(turn)`. Every call must ask for the same size.
  [[nodiscard]] std::byte* scratch(std::size_t turn, std::size_t bytes);

  /// Says that all the queued work is known to have ended, which spares the destructor's wait.
  void mark_idle() noexcept { idle_ = true; }

  struct handles;

 private:
  std::unique_ptr<handles> handles_;
  std::array<buffer, stream_count> scratch_;
  bool idle_ = false;
};

}  // namespace ferry::detail
