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

/// Replaces this process with the command. If that fails, it prints why and returns the status that
/// a shell would: 127 or 126.
[[nodiscard]] int exec_command(command_line command, const variables& added);

struct command_result {
  /// As `waitpid` gives it.
  int status;
  bool started;

  /// Ends ferry as the command ended: raises the signal that killed it, or returns its exit status.
  [[nodiscard]] int propagate() const;
};

/// Starts the command and waits for it, forwarding the signals that are sent to ferry meanwhile.
/// Call it before this process has threads. Unless `keep_descriptors` is set, ferry gives up every
/// descriptor but standard error, so that a pipe's reader sees the end when the command closes it.
[[nodiscard]] command_result supervise(command_line command, const variables& added,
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
