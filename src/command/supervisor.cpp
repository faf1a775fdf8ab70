#include "command/supervisor.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/file.hpp"
#include "base/text.hpp"
#include "command/descendants.hpp"
#include "command/output_forwarder.hpp"

namespace coterie::detail {
namespace {

using SteadyClock = std::chrono::steady_clock;

/// Holds a free port of the loopback address for the whole run, so that it is still free when its rank starts or
/// restarts. Linux lets the rank listen there, because both sockets allow reuse and this one does not listen.
class ReservedPort {
 public:
  ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int yes = 1;
    address_.sin_family = AF_INET;
    address_.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    auto* address = reinterpret_cast<sockaddr*>(&address_);
    socklen_t length = sizeof address_;
    if (socket_.descriptor() < 0 || bind(socket_.descriptor(), address, length) != 0 ||
        setsockopt(socket_.descriptor(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
        getsockname(socket_.descriptor(), address, &length) != 0) {
      throw file_error("find a free port on 127.0.0.1");
    }
  }

  std::string address() const { return fmt::format("127.0.0.1:{}", ntohs(address_.sin_port)); }

 private:
  File socket_;
  sockaddr_in address_{};
};

File watch_children() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  File file(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (file.descriptor() < 0) throw file_error("watch the ranks");
  return file;
}

std::string describe_end(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with code {}", WEXITSTATUS(status));
  return fmt::format("was ended by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

class Supervisor {
 public:
  Supervisor(const LaunchCommand& command, int signal_socket, const sigset_t& mask)
      : command_(command), signal_socket_(signal_socket), mask_(mask), ranks_(command.ranks) {}

  int run() {
    adopt_orphans();
    for (int rank = 0; rank < command_.ranks && !ending_; ++rank) start(rank);
    while (has_children_ && !launcher_dead_) {
      if (ending_ && SteadyClock::now() >= deadline_) break;
      poll_once(/*timed=*/ending_);
      // If every rank has ended, the remaining children are processes that the ranks left behind.
      if (has_children_ && std::ranges::none_of(ranks_, &Rank::process)) end_all(SIGTERM);
    }
    kill_all();
    forwarder_.close();
    // Wait for a slow reader to take the output. After an interrupt, wait only until `deadline_`.
    while (forwarder_.has_queued() && !launcher_dead_ && poll_once(/*timed=*/interrupted_)) {
    }
    return exit_code_ == 0 && forwarder_.failed() ? 1 : exit_code_;
  }

 private:
  struct Rank {
    pid_t process = 0;  // also the id of the rank's process group; zero once the rank is reaped
    int restarts = 0;
    ReservedPort port;
  };

  void start(int rank) {
    const std::string prefix = fmt::format("[{}] ", rank);
    const File output = forwarder_.open(STDOUT_FILENO, prefix);
    const File errors = forwarder_.open(STDERR_FILENO, prefix);
    // Outside the terminal's foreground group, reading from the terminal would stop the rank.
    const File nothing("/dev/null", O_RDONLY);
    const int input = rank == 0 && isatty(STDIN_FILENO) == 0 ? STDIN_FILENO : nothing.descriptor();
    setenv("COTERIE_RANK", std::to_string(rank).c_str(), 1);
    setenv("COTERIE_SIZE", std::to_string(command_.ranks).c_str(), 1);
    setenv("COTERIE_MEET_AT", ranks_.front().port.address().c_str(), 1);
    setenv("COTERIE_LISTEN", ranks_[rank].port.address().c_str(), 1);
    setenv("COTERIE_RESTART_COUNT", std::to_string(ranks_[rank].restarts).c_str(), 1);

    if (const int cause = spawn({input, output.descriptor(), errors.descriptor()}, ranks_[rank].process); cause != 0) {
      forwarder_.print(file_error("run " + quote(command_.program.front()), cause).what());
      fail(cause == ENOENT ? 127 : 126);
    }
  }

  /// Returns zero once the program is running, and otherwise the `errno` of the failure.
  int spawn(const std::array<int, 3>& streams, pid_t& process) {
    std::vector<std::string> words = command_.program;
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return errno;
    const File report(ends[0]);

    const pid_t supervisor = getpid();
    const pid_t child = fork();
    int cause = child < 0 ? errno : 0;
    if (child == 0) {
      setpgid(0, 0);
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != supervisor) _exit(1);
      for (int stream = 0; stream < 3; ++stream) dup2(streams[stream], stream);
      sigprocmask(SIG_SETMASK, &mask_, nullptr);
      execvp(arguments[0], arguments.data());
      cause = errno;
      _exit(write(ends[1], &cause, sizeof cause) < 0 ? 1 : 127);
    }
    close(ends[1]);
    if (child < 0) return cause;
    has_children_ = true;
    if (read_fully(report.descriptor(), std::as_writable_bytes(std::span(&cause, 1))) == 0) process = child;
    return cause;
  }

  /// Waits for output, a forwarded signal or a child's end, and handles it. Returns false if `deadline_` came first.
  bool poll_once(bool timed) {
    std::vector<pollfd> watched = forwarder_.poll_fds();
    const std::size_t own = watched.size();
    watched.push_back({signal_socket_, POLLIN, 0});
    watched.push_back({children_.descriptor(), POLLIN, 0});
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - SteadyClock::now()).count();
    const int timeout = timed ? static_cast<int>(std::clamp<std::int64_t>(left, 0, 86'400'000)) : -1;
    const int ready = poll(watched.data(), watched.size(), timeout);
    if (ready < 0 && errno != EINTR) throw file_error("watch the ranks");

    forwarder_.handle_events(std::span(watched).first(own));
    if (watched[own].revents != 0) on_forwarded_signal();
    if (watched[own + 1].revents != 0) reap_all();
    return ready != 0;
  }

  void on_forwarded_signal() {
    unsigned char signal = 0;
    if (read(signal_socket_, &signal, 1) != 1) {
      launcher_dead_ = true;
    } else if (signal == SIGUSR1 || signal == SIGUSR2) {
      // Signal only the rank itself: the program defines these signals, and they would end the rest of its group.
      for (const Rank& rank : ranks_) {
        if (rank.process != 0) kill(rank.process, signal);
      }
    } else if (signal == SIGTSTP || signal == SIGCONT) {
      signal_all(signal);
    } else if (std::exchange(interrupted_, true)) {
      deadline_ = SteadyClock::now();
    } else {
      end_all(signal);
    }
  }

  void reap_all() {
    // Simultaneous SIGCHLDs are merged into the first, whose pid is the only record of which rank failed first.
    signalfd_siginfo first{};
    if (read(children_.descriptor(), &first, sizeof first) > 0 && first.ssi_pid != 0) reap(P_PID, first.ssi_pid);
    while (reap(P_ALL, 0)) {
    }
  }

  bool reap(idtype_t kind, id_t id) {
    // WNOWAIT leaves the process a zombie for now, so that its pid cannot be reused and still names its group.
    siginfo_t ended{};
    if (waitid(kind, id, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 && kind == P_ALL) has_children_ = false;
    const pid_t process = ended.si_pid;
    if (process == 0) return false;
    const auto rank = std::ranges::find(ranks_, process, &Rank::process);
    const bool failed = rank != ranks_.end() && (ended.si_code != CLD_EXITED || ended.si_status != 0);
    const bool again = failed && !ending_ && rank->restarts < command_.restarts;
    if (again) kill(-process, SIGKILL);
    int status = 0;
    waitpid(process, &status, 0);
    if (rank != ranks_.end()) rank->process = 0;

    const auto number = static_cast<int>(rank - ranks_.begin());
    if (again) {
      ++rank->restarts;
      forwarder_.print(
          fmt::format("rank {} {}; restart {} of {}", number, describe_end(status), rank->restarts, command_.restarts));
      start(number);
    } else if (failed && (exit_code_ == 0 || (command_.keep_going && !ending_))) {
      forwarder_.print(fmt::format("rank {} {}", number, describe_end(status)));
      if (exit_code_ == 0) exit_code_ = exit_code_of(status);
      if (!command_.keep_going) end_all(SIGTERM);
    }
    return true;
  }

  void fail(int exit_code) {
    if (exit_code_ == 0) exit_code_ = exit_code;
    end_all(SIGTERM);
  }

  void end_all(int signal) {
    if (std::exchange(ending_, true)) return;
    deadline_ = SteadyClock::now() + std::chrono::duration_cast<SteadyClock::duration>(command_.grace);
    signal_all(signal);
    signal_all(SIGCONT);  // a stopped process could not act on `signal`
  }

  /// Sends `signal` once to each descendant: through its rank's process group, or directly if it is in no rank's group.
  void signal_all(int signal) const {
    const std::vector<Descendant> all = descendants();
    for (const Rank& rank : ranks_) {
      if (rank.process != 0) kill(-rank.process, signal);
    }
    for (const Descendant& process : all) {
      if (std::ranges::count(ranks_, process.group, &Rank::process) == 0) kill(process.id, signal);
    }
  }

  void kill_all() {
    ending_ = true;
    reap_all();
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (ranks_[rank].process == 0) continue;
      kill(-std::exchange(ranks_[rank].process, 0), SIGKILL);
      forwarder_.print(fmt::format("rank {} did not end in time, and was killed", rank));
      if (exit_code_ == 0) exit_code_ = 128 + SIGKILL;
    }
    kill_descendants();
  }

  const LaunchCommand& command_;
  const int signal_socket_;
  const sigset_t mask_;
  const File children_ = watch_children();
  OutputForwarder forwarder_;
  std::vector<Rank> ranks_;
  SteadyClock::time_point deadline_;
  int exit_code_ = 0;
  bool has_children_ = false;
  bool ending_ = false;         // all ranks were asked to end by `deadline_`, and none is restarted
  bool interrupted_ = false;    // the launcher got a signal to end
  bool launcher_dead_ = false;  // the launcher is dead
};

}  // namespace

int exit_code_of(int status) noexcept { return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status); }

int supervise_ranks(const LaunchCommand& command, int signal_socket, const sigset_t& mask) {
  try {
    return Supervisor(command, signal_socket, mask).run();
  } catch (...) {
    kill_descendants();
    throw;
  }
}

}  // namespace coterie::detail
