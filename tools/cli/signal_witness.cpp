#include "cli/signal_witness.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace ferry::tools {
namespace {

constexpr pid_t nobody = -1;

/// Or `pkill ferry` would look like a signal to the group. The command's words stay, since a
/// `pkill -f` that matches them usually reaches the command too.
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
    siginfo_t got{};
    const pid_t sender = sigtimedwait(&asked, &got, &delivery) == number ? got.si_pid : nobody;
    send(line, &sender, sizeof sender, MSG_NOSIGNAL);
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

bool signal_witness::saw(const siginfo_t& signal) const {
  // One from another sender came to the witness alone, at some earlier time.
  return sender_of(signal.si_signo) == signal.si_pid;
}

pid_t signal_witness::sender_of(int number) const {
  if (process_ < 0 || send(line_.get(), &number, sizeof number, MSG_NOSIGNAL) <= 0) {
    return nobody;
  }
  // The group may have been stopped, and only this process told to go on. The witness then names
  // this process as the sender of its SIGCONT, which matches no other.
  constexpr int patience_ms = 50;
  for (pollfd reply{line_.get(), POLLIN, 0}; poll(&reply, 1, patience_ms) == 0;) {
    siginfo_t stopped{};
    if (waitid(P_PID, static_cast<id_t>(process_), &stopped, WSTOPPED | WNOHANG) == 0 &&
        stopped.si_pid != 0) {
      kill(process_, SIGCONT);
    }
  }
  pid_t sender = nobody;
  return read(line_.get(), &sender, sizeof sender) > 0 ? sender : nobody;
}

}  // namespace ferry::tools
