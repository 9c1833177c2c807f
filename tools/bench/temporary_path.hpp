#pragma once

#include <filesystem>
#include <string_view>

namespace ferry::tools {

/// The path of a temporary file, which is removed on destruction or when a signal ends the process.
class temporary_path {
 public:
  temporary_path(const std::filesystem::path& folder, std::string_view suffix);
  temporary_path(const temporary_path&) = delete;
  temporary_path& operator=(const temporary_path&) = delete;
  ~temporary_path();

  operator const std::filesystem::path&() const noexcept { return path_; }

  void remove() const noexcept;

 private:
  std::filesystem::path path_;
};

}  // namespace ferry::tools
