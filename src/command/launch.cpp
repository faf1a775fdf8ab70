// `coterie launch` is two processes, so that either can clean up after the other is killed. This one, the launcher,
// only passes signals on and waits. Its child, the supervisor, is the ranks' parent.

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <exception>
#include <vector>

#include <fmt/format.h>

#include "base/file.hpp"
#include "command/commands.hpp"
#include "command/descendants.hpp"
#include "command/supervisor.hpp"
#include "command/terminal.hpp"

namespace coterie::detail {
namespace {

/// The signals that the launcher forwards. A signal that is ignored, as under `nohup`, is left out and stays ignored.
sigset_t signals_to_forward() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  return signals;
}

[[noreturn]] void become_supervisor(const LaunchCommand& command, int signal_socket, const sigset_t& mask) {
  // A signal sent to the launcher by process group or by name must not reach the supervisor.
  setpgid(0, 0);
  prctl(PR_SET_NAME, "rank-keeper");
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  try {
    _exit(supervise_ranks(command, signal_socket, mask));
  } catch (...) {
    print_line(STDERR_FILENO, fmt::format("coterie launch: {}", to_error(std::current_exception()).what()));
  }
  _exit(1);
}

/// Forwards `signals` until the supervisor ends, and returns its `waitpid` status.
int forward_signals(const sigset_t& signals, pid_t supervisor, int signal_socket) {
  for (int status = 0;;) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal == SIGCHLD && waitpid(supervisor, &status, WNOHANG) == supervisor) return status;
    if (signal < 0 || signal == SIGCHLD) continue;
    const auto signal_byte = static_cast<unsigned char>(signal);
    send(signal_socket, &signal_byte, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (signal == SIGTSTP) raise(SIGSTOP);
  }
}

}  // namespace

int execute(const LaunchCommand& command) {
  std::signal(SIGCHLD, SIG_DFL);  // if SIGCHLD were ignored, exit codes would be thrown away
  sigset_t signals = signals_to_forward();
  sigaddset(&signals, SIGCHLD);
  sigset_t mask;
  sigprocmask(SIG_BLOCK, &signals, &mask);

  // A shell that started this program with `exec` may have left it children, such as the reader of its output.
  const std::vector<Descendant> inherited = descendants();
  adopt_orphans();

  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw file_error("make a socket");
  const File signal_socket(ends[0]);
  const File supervisor_end(ends[1]);
  const pid_t supervisor = fork();
  if (supervisor < 0) throw file_error("start a process");
  if (supervisor == 0) {
    close(signal_socket.descriptor());
    become_supervisor(command, supervisor_end.descriptor(), mask);
  }

  const int status = forward_signals(signals, supervisor, signal_socket.descriptor());
  if (WIFSIGNALED(status)) {
    kill_descendants(inherited);
    print_line(STDERR_FILENO,
               fmt::format("coterie launch: the ranks' parent was ended by signal {}", WTERMSIG(status)));
  }
  return exit_code_of(status);
}

}  // namespace coterie::detail
