#include "cli/signal_witness.hpp"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>

namespace ferry::tools {
namespace {

/// Or `pkill ferry` would look like a signal to the group. The command's words stay, since a
/// `pkill -f` that matches them does reach the command.
void drop_ferrys_name(command_line command) {
  prctl(PR_SET_NAME, "signal-witness");
  std::fill(program_invocation_name, command[0], ' ');
}

[[noreturn]] void answer(int line) {
  for (int number = 0; read(line, &number, sizeof number) > 0;) {
    sigset_t asked;
    sigemptyset(&asked);
    sigaddset(&asked, number);
    constexpr timespec delivery{0, 20'000'000};
    const bool seen = sigtimedwait(&asked, nullptr, &delivery) == number;
    send(line, &seen, sizeof seen, MSG_NOSIGNAL);
  }
  _exit(0);
}

}  // namespace

signal_witness::signal_witness(command_line command) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return;
  }
  line_ = detail::descriptor(ends[0]);
  const detail::descriptor theirs(ends[1]);
  process_ = fork();
  if (process_ == 0) {
    close(ends[0]);
    drop_ferrys_name(command);
    answer(theirs.get());
  }
}

signal_witness::~signal_witness() {
  if (process_ > 0) {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
}

bool signal_witness::saw(int number) const {
  if (process_ < 0) {
    return false;
  }
  // The group was stopped, and only this process told to go on.
  siginfo_t stopped{};
  if (waitid(P_PID, static_cast<id_t>(process_), &stopped, WSTOPPED | WNOHANG) == 0 &&
      stopped.si_pid != 0) {
    kill(process_, SIGCONT);
    static_cast<void>(ask(SIGCONT));
  }
  return ask(number);
}

bool signal_witness::ask(int number) const {
  bool seen = false;
  return send(line_.get(), &number, sizeof number, MSG_NOSIGNAL) > 0 &&
         read(line_.get(), &seen, sizeof seen) > 0 && seen;
}

}  // namespace ferry::tools
