#pragma once

#include "system/byte_size.hpp"

#include <cstddef>

namespace ferry::detail {

inline constexpr std::size_t huge_page_bytes = 2 * mib;

[[nodiscard]] std::size_t page_bytes() noexcept;

/// Owns anonymous pages: aligned, and huge where the system allows, from 2 MiB up.
class page_mapping {
 public:
  page_mapping() = default;
  /// @throws out_of_memory
  explicit page_mapping(std::size_t bytes);
  page_mapping(page_mapping&& other) noexcept;
  page_mapping& operator=(page_mapping&& other) noexcept;
  ~page_mapping();

  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return bytes_; }

  /// For memory under DMA, which a fork's copy-on-write could move from beneath the device.
  void keep_from_children() const noexcept;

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

}  // namespace ferry::detail
