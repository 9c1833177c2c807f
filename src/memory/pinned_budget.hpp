#pragma once

#include <cstddef>
#include <optional>

namespace ferry::detail {

/// A share of the process's pinned budget, returned on destruction.
class budget_share {
 public:
  /// Nothing if the budget has too little left.
  [[nodiscard]] static std::optional<budget_share> take(std::size_t bytes);

  [[nodiscard]] static std::size_t limit();
  [[nodiscard]] static std::size_t taken() noexcept;

  /// Throws the `out_of_memory` of a request that the budget cannot meet.
  [[noreturn]] static void refuse(std::size_t bytes);

  budget_share(budget_share&& other) noexcept;
  budget_share& operator=(budget_share&& other) noexcept;
  ~budget_share();

  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

 private:
  explicit budget_share(std::size_t bytes) : bytes_(bytes) {}

  std::size_t bytes_;
};

}  // namespace ferry::detail
