#pragma once

#include "cli/commands.hpp"
#include "system/descriptor.hpp"

#include <sys/types.h>

#include <csignal>

namespace ferry::tools {

/// A signal does not say whether it was sent to the whole group, and so has reached the command
/// already. This second process in the group knows: it has the signal too.
class signal_witness {
 public:
  /// `command` lies within this process's own arguments. The signals to ask about must be blocked.
  explicit signal_witness(command_line command);
  signal_witness(const signal_witness&) = delete;
  signal_witness& operator=(const signal_witness&) = delete;
  ~signal_witness();

  [[nodiscard]] bool saw(const siginfo_t& signal) const;

 private:
  [[nodiscard]] pid_t sender_of(int number) const;

  detail::descriptor line_;
  pid_t process_ = -1;
};

}  // namespace ferry::tools
