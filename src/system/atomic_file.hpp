#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

namespace ferry::detail {

/// A file that takes its name only once it is whole and on disk, so that a failure or a kill
/// leaves an earlier one as it was. A symbolic link is followed, and a device or pipe is written
/// in place. Failures are `ferry::error`s that name the file.
class atomic_file {
 public:
  explicit atomic_file(const std::filesystem::path& path);
  atomic_file(const atomic_file&) = delete;
  atomic_file& operator=(const atomic_file&) = delete;
  /// Discards the file unless it was committed.
  ~atomic_file();

  /// Fails now, rather than after long work, if `path` could not be written.
  static void require_writable(const std::filesystem::path& path);

  void append(std::span<const std::byte> bytes);
  void commit();

 private:
  [[noreturn]] void fail(int code) const;

  std::filesystem::path given_;
  std::filesystem::path target_;
  /// Empty when writing in place, and after `commit`.
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

}  // namespace ferry::detail
