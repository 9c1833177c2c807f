#pragma once

#include "plan/shape.hpp"

#include <atomic>
#include <cstddef>
#include <mutex>

namespace ferry::detail {

/// Reads a thousand short runs of a file with one system call, where `pread` needs one each.
///
/// It maps the file, but only the kernel touches the mapping. A page that is gone is then a failed
/// call, and not the signal that would kill the process.
class run_gatherer {
 public:
  /// Borrows the descriptor. The file is mapped on first use.
  run_gatherer(int file, std::ptrdiff_t size) noexcept : file_(file), size_(size) {}
  run_gatherer(const run_gatherer&) = delete;
  run_gatherer& operator=(const run_gatherer&) = delete;
  ~run_gatherer();

  /// Copies the runs of `form`, from `offset` of the file. Threads may call it at once.
  ///
  /// @returns false if they must be read some other way, which will also find out why.
  [[nodiscard]] bool gather(std::ptrdiff_t offset, std::byte* into, const shape& form);

 private:
  int file_;
  std::ptrdiff_t size_;
  std::once_flag mapped_;
  std::byte* mapping_ = nullptr;
  std::atomic<bool> failed_ = false;
};

}  // namespace ferry::detail
