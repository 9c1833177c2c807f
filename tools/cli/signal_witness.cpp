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

/// Renames the helper. Otherwise `pkill ferry` would hit both it and ferry, which looks like a
/// signal to the group, and the command would never get it. The command's words stay, since a
/// `pkill -f` that matches them usually reaches the command too.
void rename_helper(command_line command) {
  prctl(PR_SET_NAME, "signal-witness");
  std::fill(program_invocation_name, command[0], ' ');
}

[[noreturn]] void serve_queries(int socket_end) {
  for (int number = 0; read(socket_end, &number, sizeof number) > 0;) {
    sigset_t asked;
    sigemptyset(&asked);
    sigaddset(&asked, number);
    constexpr timespec delivery{0, 20'000'000};
    siginfo_t got{};
    const pid_t sender = sigtimedwait(&asked, &got, &delivery) == number ? got.si_pid : nobody;
    send(socket_end, &sender, sizeof sender, MSG_NOSIGNAL);
  }
  _exit(0);
}

}  // namespace

signal_witness::signal_witness(command_line command) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return;
  }
  socket_ = detail::descriptor(ends[0]);
  const detail::descriptor theirs(ends[1]);
  process_ = fork();
  if (process_ == 0) {
    close(ends[0]);
    rename_helper(command);
    serve_queries(theirs.get());
  }
}

signal_witness::~signal_witness() {
  if (process_ > 0) {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
}

bool signal_witness::also_received(const siginfo_t& signal) const {
  // The senders must match: an earlier signal that was sent to the helper alone may still be
  // pending.
  return sender_of(signal.si_signo) == signal.si_pid;
}

pid_t signal_witness::sender_of(int number) const {
  if (process_ < 0 || send(socket_.get(), &number, sizeof number, MSG_NOSIGNAL) <= 0) {
    return nobody;
  }
  // If the group was stopped and only ferry was continued, the helper cannot reply until we
  // continue it too. That SIGCONT has ferry as its sender, so it is never mistaken for the group's.
  constexpr int patience_ms = 50;
  for (pollfd reply{socket_.get(), POLLIN, 0}; poll(&reply, 1, patience_ms) == 0;) {
    siginfo_t stopped{};
    if (waitid(P_PID, static_cast<id_t>(process_), &stopped, WSTOPPED | WNOHANG) == 0 &&
        stopped.si_pid != 0) {
      kill(process_, SIGCONT);
    }
  }
  pid_t sender = nobody;
  return read(socket_.get(), &sender, sizeof sender) > 0 ? sender : nobody;
}

}  // namespace ferry::tools
