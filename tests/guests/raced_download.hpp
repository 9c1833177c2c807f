#pragma once

#include "guests/guest.hpp"

#include <algorithm>
#include <atomic>
#include <span>
#include <thread>

namespace guest {

inline constexpr std::size_t raced_bytes = 48 * mib;
inline constexpr std::size_t raced_window = 32;

/// Checks that a download does not see a write that another thread queues while it runs.
///
/// `download` must read `raced_bytes` bytes of value 1. Once the first has arrived, another thread
/// runs `write`, which changes some of the last `raced_window` bytes on the GPU. Returns whether
/// `write` itself was held back until the last byte had arrived.
inline bool expect_to_come_after(const std::function<void(unsigned char*)>& download,
                                 const std::function<void()>& write, int line = __builtin_LINE()) {
  bytes back(raced_bytes);
  std::atomic_flag watching;
  bool held_back = false;
  std::jthread writer([&] {
    while (std::atomic_ref(back.front()) == 0) {
      watching.test_and_set();
    }
    write();
    held_back = std::atomic_ref(back.back()) != 0;
  });
  while (!watching.test()) {
    std::this_thread::yield();
  }
  download(back.data());
  expect(std::ranges::count(std::span(back).last(raced_window), 1) == raced_window,
         ("a download saw later work, at line " + std::to_string(line)).c_str());
  writer.join();
  return held_back;
}

}  // namespace guest
