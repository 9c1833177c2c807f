#pragma once

#include "cli/commands.hpp"
#include "system/descriptor.hpp"

#include <sys/types.h>

#include <csignal>

namespace ferry::tools {

/// A helper process that finds out whether a signal was sent to the whole process group or only to
/// ferry, so that the command gets it exactly once. The signal itself does not say. The helper is
/// in the same group and blocks its signals, so one that was sent to the group is pending there
/// too.
class signal_witness {
 public:
  /// Starts the helper. `command` must point into this process's own `argv`, and the signals to ask
  /// about must already be blocked.
  explicit signal_witness(command_line command);
  signal_witness(const signal_witness&) = delete;
  signal_witness& operator=(const signal_witness&) = delete;
  ~signal_witness();

  [[nodiscard]] bool also_received(const siginfo_t& signal) const;

 private:
  [[nodiscard]] pid_t sender_of(int number) const;

  detail::descriptor socket_;
  pid_t process_ = -1;
};

}  // namespace ferry::tools
