#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace ferry::tools {

/// How a plain program reads or writes a whole file: each thread takes a share, in blocks.
struct plain_io {
  int threads;
  std::size_t block_bytes;
  /// Whether to bypass the page cache, with `O_DIRECT`.
  bool direct;

  [[nodiscard]] std::string name() const;

  /// `memory` must be aligned to pages, and is padded to a whole number of them.
  void read(const std::filesystem::path& path, std::span<std::byte> memory) const;
  /// Writes the file and calls `fsync`.
  void write(const std::filesystem::path& path, std::span<std::byte> memory) const;
};

[[nodiscard]] bool allows_direct_io(const std::filesystem::path& path);

/// Drops a synced file from the page cache. False if it stays there, as on a RAM disk.
bool evict(const std::filesystem::path& path);

}  // namespace ferry::tools
