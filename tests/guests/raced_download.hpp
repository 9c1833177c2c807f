#pragma once

#include "guests/guest.hpp"

#include <atomic>
#include <thread>

namespace guest {

inline constexpr std::size_t raced_bytes = 48 * mib;

/// `download` reads `raced_bytes` ones. Once the first has arrived, another thread runs `write`,
/// which changes the last on the GPU. That was queued later, so the download must not see it.
inline void expect_to_come_after(const std::function<void(unsigned char*)>& download,
                                 const std::function<void()>& write, int line = __builtin_LINE()) {
  bytes back(raced_bytes);
  std::atomic_flag watching;
  const std::jthread writer([&] {
    while (std::atomic_ref(back.front()) == 0) {
      watching.test_and_set();
    }
    write();
  });
  while (!watching.test()) {
    std::this_thread::yield();
  }
  download(back.data());
  expect(back.back() == 1, ("a download saw later work, at line " + std::to_string(line)).c_str());
}

}  // namespace guest
