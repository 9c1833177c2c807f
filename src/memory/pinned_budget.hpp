#pragma once

#include <cstddef>
#include <optional>

namespace ferry::detail {

/// A share of the process's pinned budget, returned on destruction.
class pinned_reservation {
 public:
  /// Nothing if the budget has too little left.
  [[nodiscard]] static std::optional<pinned_reservation> take(std::size_t bytes);

  [[nodiscard]] static std::size_t limit();
  [[nodiscard]] static std::size_t taken() noexcept;

  /// Throws the `out_of_memory` of a request that the budget cannot meet.
  [[noreturn]] static void refuse(std::size_t bytes);

  pinned_reservation(pinned_reservation&& other) noexcept;
  pinned_reservation& operator=(pinned_reservation&& other) noexcept;
  ~pinned_reservation();

  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

 private:
  explicit pinned_reservation(std::size_t bytes) : bytes_(bytes) {}

  std::size_t bytes_;
};

}  // namespace ferry::detail
