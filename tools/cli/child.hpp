#pragma once

#include "cli/commands.hpp"

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

// Starts a user's command so that its arguments, streams, signals and status pass through.
namespace ferry::tools {

using variables = std::vector<std::pair<std::string, std::string>>;

/// One of the libraries that are installed with the command, if it is there.
[[nodiscard]] std::optional<std::filesystem::path> own_library(const char* name);

/// Replaces this process. It returns only on failure, with a message and a shell's status.
[[nodiscard]] int become(command_line command, const variables& added);

struct ending {
  /// As `waitpid` gives it.
  int status;
  bool started;

  /// Dies of the command's signal, or returns its exit status.
  [[nodiscard]] int pass_on() const;
};

/// Waits for the command, and forwards the signals that are sent to this process meanwhile. Call
/// it before this process has threads. Unless told to keep them, it lets go of every descriptor but
/// standard error, so that others see the command close its own.
[[nodiscard]] ending supervise(command_line command, const variables& added,
                               bool keep_descriptors = false);

/// Removed with its contents on destruction.
class temporary_folder {
 public:
  temporary_folder();
  temporary_folder(const temporary_folder&) = delete;
  temporary_folder& operator=(const temporary_folder&) = delete;
  ~temporary_folder();

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace ferry::tools
