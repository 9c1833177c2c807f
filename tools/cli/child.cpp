#include "cli/child.hpp"

#include "cli/signal_witness.hpp"
#include "system/descriptor.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace ferry::tools {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(std::string_view what) {
  throw error(fmt::format("ferry: cannot {}: {}", what, std::strerror(errno)));
}

/// Every signal but those of job control, which must stop ferry along with the command.
sigset_t forwarded_signals() {
  sigset_t signals;
  sigfillset(&signals);
  for (const int kept : {SIGTSTP, SIGTTIN, SIGTTOU}) {
    sigdelset(&signals, kept);
  }
  return signals;
}

void release_descriptors() {
  std::vector<int> held;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd", ignored)) {
    held.push_back(std::stoi(entry.path().filename()));
  }
  const detail::descriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const int each : held) {
    if (each != STDERR_FILENO) {
      dup2(nothing.get(), each);
    }
  }
}

/// Some commands, such as `timeout`, move to a process group of their own. Without ferry such a
/// command would lead the shell's job and so stay in its group. When ferry is the leader instead,
/// it sends the group's signals on to the command's new group.
void forward_from_group(pid_t child, int number) {
  if (getpgrp() == getpid() && getpgid(child) == child) {
    killpg(child, number);
  }
}

int wait_forwarding(pid_t child, command_line command, const sigset_t& signals) {
  const signal_witness group(command);
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t signal{};
    const int number = sigwaitinfo(&signals, &signal);
    if (number <= 0 || number == SIGCHLD) {
      continue;
    }
    if (group.also_received(signal)) {
      forward_from_group(child, number);
    } else {
      kill(child, number);
    }
  }
  return status;
}

}  // namespace

std::optional<fs::path> own_library(const char* name) {
  const fs::path folder = fs::read_symlink("/proc/self/exe").parent_path();
  for (const char* relative : {FERRY_PRIVATE_LIBRARIES, "../lib/ferry"}) {
    if (fs::path library = (folder / relative / name).lexically_normal(); fs::exists(library)) {
      return library;
    }
  }
  return std::nullopt;
}

int exec_command(command_line command, const variables& added) {
  for (const auto& [name, value] : added) {
    setenv(name.c_str(), value.c_str(), 1);
  }
  execvp(command[0], command);
  const bool missing = errno == ENOENT || errno == ENOTDIR;
  fmt::print(stderr, "ferry: cannot run '{}': {}\n", command[0],
             missing ? "command not found; check its name and PATH" : std::strerror(errno));
  return missing ? 127 : 126;
}

int command_result::propagate() const {
  if (WIFSIGNALED(status)) {
    static_cast<void>(std::fflush(nullptr));
    // ferry's own core file would overwrite the command's.
    const rlimit none{};
    setrlimit(RLIMIT_CORE, &none);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, WTERMSIG(status));
    sigprocmask(SIG_UNBLOCK, &only, nullptr);
    static_cast<void>(std::signal(WTERMSIG(status), SIG_DFL));
    static_cast<void>(std::raise(WTERMSIG(status)));
    return 128 + WTERMSIG(status);
  }
  return WEXITSTATUS(status);
}

command_result supervise(command_line command, const variables& added, bool keep_descriptors) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    fail("make a pipe");
  }
  const detail::descriptor failures(ends[0]);
  const sigset_t signals = forwarded_signals();
  sigset_t mask;
  sigprocmask(SIG_BLOCK, &signals, &mask);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  if (child == 0) {
    // ferry cannot forward SIGKILL, so the kernel is asked to kill the command when ferry dies.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    static_cast<void>(std::signal(SIGCHLD, on_child));
    sigprocmask(SIG_SETMASK, &mask, nullptr);
    const auto status = static_cast<unsigned char>(exec_command(command, added));
    _exit(write(ends[1], &status, 1) == 1 ? status : exit_failure);
  }
  if (child < 0) {
    fail("start a process");
  }
  close(ends[1]);
  char failure = 0;
  const bool started = read(failures.get(), &failure, 1) == 0;
  if (!keep_descriptors) {
    release_descriptors();
  }
  const int status = wait_forwarding(child, command, signals);
  // Discard pending signals, such as the Ctrl-C that ended the command. They would kill ferry
  // before it has printed its summary.
  for (constexpr timespec now{}; sigtimedwait(&signals, nullptr, &now) > 0;) {
  }
  sigprocmask(SIG_SETMASK, &mask, nullptr);
  return {status, started};
}

temporary_folder::temporary_folder() {
  const char* chosen = std::getenv("TMPDIR");
  const fs::path parent = fs::absolute(chosen != nullptr && *chosen != '\0' ? chosen : "/tmp");
  std::string name = parent / "ferry-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    fail(fmt::format("make a folder in '{}', which TMPDIR chooses", parent.string()));
  }
  path_ = name;
}

temporary_folder::~temporary_folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace ferry::tools
