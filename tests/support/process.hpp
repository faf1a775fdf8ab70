#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

/// A child process whose standard output can be read. It is killed when this object, or this process, ends.
class Process {
 public:
  explicit Process(std::vector<std::string> command) {
    std::vector<char*> arguments;
    arguments.reserve(command.size() + 1);
    for (std::string& word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    std::array<int, 2> pipe{};
    if (pipe2(pipe.data(), O_CLOEXEC) != 0) throw std::runtime_error("no pipe");
    id_ = fork();
    if (id_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      dup2(pipe[1], STDOUT_FILENO);
      execvp(arguments[0], arguments.data());
      _exit(127);
    }
    close(pipe[1]);
    output_ = pipe[0];
    if (id_ < 0) throw std::runtime_error("no process");
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    if (id_ > 0) kill();
    close(output_);
  }

  pid_t id() const noexcept { return id_; }

  /// Without its line break. Throws if none comes within half a minute.
  std::string read_line() const {
    std::string line;
    for (pollfd readable{output_, POLLIN, 0}; poll(&readable, 1, 30'000) == 1;) {
      char next = 0;
      if (read(output_, &next, 1) != 1) break;
      if (next == '\n') return line;
      line += next;
    }
    throw std::runtime_error("the process wrote no whole line, only '" + line + "'");
  }

  void signal(int number) const {
    if (id_ > 0) ::kill(id_, number);
  }
  /// Returns once the process has stopped.
  void freeze() const {
    signal(SIGSTOP);
    waitpid(id_, nullptr, WUNTRACED);
  }
  void kill() {
    signal(SIGKILL);
    wait();
  }
  /// The exit code, or 128 plus the signal.
  int wait() {
    int status = 0;
    if (id_ > 0) waitpid(std::exchange(id_, 0), &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }

 private:
  pid_t id_ = 0;
  int output_ = -1;
};
