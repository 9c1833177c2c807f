#pragma once

#include <filesystem>
#include <string>

namespace ferry::test {

struct outcome {
  int status;
  std::string out;
  std::string err;
};

/// Runs a shell command, with this process's environment.
outcome run_command(const std::string& command);

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, const std::string& contents);

/// An empty folder, removed with its contents on destruction.
class scratch_folder {
 public:
  scratch_folder();
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace ferry::test
