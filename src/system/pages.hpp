#pragma once

#include "system/byte_size.hpp"

#include <cstddef>

namespace ferry::detail {

inline constexpr std::size_t huge_page_bytes = 2 * mib;

[[nodiscard]] std::size_t page_bytes() noexcept;

/// What a forked child gets of a mapping. Memory under DMA is never copied: copy-on-write could
/// leave the device with the child's pages, or else the kernel copies all of it during the fork.
enum class on_fork : unsigned char { copy, share, drop };

/// Owns anonymous pages: aligned, and huge where the system allows, from 2 MiB up.
class page_mapping {
 public:
  page_mapping() = default;
  /// @throws out_of_memory
  explicit page_mapping(std::size_t bytes, on_fork child = on_fork::copy);
  page_mapping(page_mapping&& other) noexcept;
  page_mapping& operator=(page_mapping&& other) noexcept;
  ~page_mapping();

  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return bytes_; }

  /// Forgets the pages without unmapping them.
  void abandon() noexcept { data_ = nullptr; }

 private:
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

/// Whether samples of a large range find it mostly without memory behind it.
[[nodiscard]] bool is_mostly_untouched(const std::byte* data, std::size_t bytes) noexcept;

/// Asks for huge pages in the part of a range that whole ones cover.
void request_huge_pages(std::byte* data, std::size_t bytes) noexcept;

/// Faults the range in with one system call, if the kernel can. It changes no byte.
void populate(std::byte* data, std::size_t bytes) noexcept;

/// Whether the system says that reading this address would fault.
[[nodiscard]] bool is_unreadable(const std::byte* address) noexcept;

}  // namespace ferry::detail
