#include "process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace support {
namespace {

[[noreturn]] void fail(int code, const std::string& what) {
  throw std::system_error(code, std::generic_category(), what);
}

}  // namespace

Process::Process(const std::vector<std::string>& command, Capture capture) {
  if (access(command.at(0).c_str(), X_OK) != 0) fail(errno, "cannot run " + command[0]);
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = const_cast<char*>(command[i].c_str());

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail(errno, "cannot make a pipe");
  const pid_t parent = getpid();
  id_ = fork();
  if (id_ == 0) {
    // The parent may have died before the request took effect.
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && dup2(ends[1], STDOUT_FILENO) >= 0 &&
        (capture == Capture::output || dup2(ends[1], STDERR_FILENO) >= 0)) {
      execv(arguments[0], arguments.data());
    }
    _exit(127);
  }
  const int code = errno;
  close(ends[1]);
  if (id_ < 0) {
    close(ends[0]);
    fail(code, "cannot start " + command[0]);
  }
  output_ = ends[0];
}

Process::Process(Process&& other) noexcept
    : id_(std::exchange(other.id_, -1)), output_(std::exchange(other.output_, -1)), unread_(std::move(other.unread_)) {}

Process::~Process() {
  if (id_ > 0) {
    ::kill(id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }
  if (output_ >= 0) close(output_);
}

std::optional<std::string> Process::read_line(std::chrono::seconds patience) {
  for (;;) {
    if (const std::size_t end = unread_.find('\n'); end != std::string::npos) {
      std::string line = unread_.substr(0, end);
      unread_.erase(0, end + 1);
      return line;
    }
    pollfd readable{.fd = output_, .events = POLLIN, .revents = 0};
    const int ready = poll(&readable, 1, static_cast<int>(std::chrono::milliseconds(patience).count()));
    if (ready == 0)
      throw std::runtime_error("a child process was silent for " + std::to_string(patience.count()) + " s");

    std::array<char, 4096> bytes{};
    const ssize_t count = ready < 0 ? -1 : read(output_, bytes.data(), bytes.size());
    if (count > 0) {
      unread_.append(bytes.data(), static_cast<std::size_t>(count));
    } else if (count == 0) {
      if (unread_.empty()) return std::nullopt;
      return std::exchange(unread_, {});
    } else if (errno != EINTR) {
      fail(errno, "cannot read from a child process");
    }
  }
}

int Process::wait() {
  if (id_ <= 0) throw std::logic_error("there is no process to wait for");
  int status = 0;
  while (waitpid(id_, &status, 0) < 0) {
    if (errno != EINTR) fail(errno, "cannot wait for a child process");
  }
  id_ = -1;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int Process::kill() {
  if (id_ > 0) ::kill(id_, SIGKILL);
  return wait();
}

void Process::freeze() const {
  if (id_ <= 0) throw std::logic_error("there is no process to freeze");
  ::kill(id_, SIGSTOP);
  siginfo_t ignored{};
  while (waitid(P_PID, id_, &ignored, WSTOPPED | WEXITED | WNOWAIT) < 0) {
    if (errno != EINTR) fail(errno, "cannot wait for a child process");
  }
}

}  // namespace support
