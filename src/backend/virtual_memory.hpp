#pragma once

#include <cstddef>

namespace ferry::detail {

/// The optional part of a back end that keeps addresses apart from the memory behind them.
///
/// Calls act on the current device. Addresses and sizes are multiples of `page_bytes`.
class virtual_memory_backend {
 public:
  virtual ~virtual_memory_backend() = default;

  /// 0 if the device or its driver has no virtual memory, and then no other call may be made.
  [[nodiscard]] virtual std::size_t page_bytes() = 0;

  [[nodiscard]] virtual std::byte* reserve(std::size_t bytes) = 0;
  /// Takes one whole reservation, with nothing mapped in it.
  virtual void unreserve(std::byte* address, std::size_t bytes) = 0;

  /// Puts new memory, with unspecified contents, behind reserved addresses. A failure leaves none.
  virtual void map(std::byte* address, std::size_t bytes) = 0;
  /// Moves the memory of one whole mapping behind other addresses. A failure changes nothing.
  virtual void remap(std::byte* from, std::byte* to, std::size_t bytes) = 0;
  /// Frees one whole mapping. Unlike `cudaFree`, it does not wait for the work that uses it.
  virtual void unmap(std::byte* address, std::size_t bytes) = 0;
};

}  // namespace ferry::detail
