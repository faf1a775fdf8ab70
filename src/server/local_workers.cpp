#include <coterie/server/local_workers.hpp>

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <future>
#include <thread>

#include <fmt/format.h>

#include "base/file.hpp"
#include "base/refuse.hpp"
#include "base/text.hpp"

namespace coterie {
namespace {

using detail::File;

/// Set for a worker that runs its parent's own program, which would start workers without end if it did not serve.
constexpr std::string_view own_program_variable = "COTERIE_LOCAL_WORKER";

std::array<File, 2> make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw detail::file_error("make a pipe");
  return {File(ends[0]), File(ends[1])};
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

}  // namespace

/// One worker. The kernel kills a child when the thread that forked it ends, so each has a thread that outlasts it.
class LocalWorkers::Process {
 public:
  Process(std::vector<std::string> command, std::vector<std::string> environment) : name_(command.front()) {
    std::promise<pid_t> started;
    std::future<pid_t> id = started.get_future();
    std::promise<std::string> announced;
    address_ = announced.get_future();
    parent_ = std::jthread(&Process::run, std::move(command), std::move(environment), std::move(started),
                           std::move(announced));
    id_ = id.get();
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { end(SIGKILL); }

  pid_t id() const noexcept { return id_; }
  bool has_ended() const noexcept { return exit_code_.has_value(); }

  const std::string& address(Duration timeout) {
    if (address_.wait_until(detail::later(born_, timeout)) != std::future_status::ready) {
      detail::refuse<Code::unavailable>("{} did not print 'listening on' within {}", detail::quote(name_),
                                        detail::describe(timeout));
    }
    if (!address_.get().empty()) return address_.get();
    detail::refuse<Code::unavailable>("{} ended with code {} before it served as a worker", detail::quote(name_),
                                      end(0));
  }

  int end(int signal) noexcept {
    if (exit_code_) return *exit_code_;
    ::kill(id_, signal);
    ::kill(id_, SIGCONT);
    parent_.join();
    ::kill(-id_, SIGKILL);  // what it has left running in its process group
    int status = 0;
    while (waitpid(id_, &status, 0) < 0 && errno == EINTR) {
    }
    return exit_code_.emplace(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
  }

 private:
  static void run(std::vector<std::string> command, std::vector<std::string> environment, std::promise<pid_t> started,
                  std::promise<std::string> announced) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // the program's own threads take its signals
    try {
      auto [output, childs_end] = make_pipe();
      const pid_t child = start(std::move(command), std::move(environment), std::move(childs_end));
      started.set_value(child);
      forward(child, output, announced);
    } catch (const Error&) {
      started.set_exception(std::current_exception());
    }
  }

  static pid_t start(std::vector<std::string> command, std::vector<std::string> environment, File output) {
    const std::vector<char*> arguments = pointers_to(command);
    const std::vector<char*> variables = pointers_to(environment);
    auto [report, childs_end] = make_pipe();
    const pid_t parent = getpid();
    const pid_t child = fork();
    int cause = errno;
    if (child == 0) {
      sigset_t none;
      sigemptyset(&none);
      setpgid(0, 0);  // Ctrl-C is for the program, which decides what becomes of its workers
      // The parent may have died before the request took effect.
      if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
          dup2(output.descriptor(), STDOUT_FILENO) >= 0 && sigprocmask(SIG_SETMASK, &none, nullptr) == 0)
        execvpe(arguments[0], arguments.data(), variables.data());
      cause = errno;
      _exit(write(childs_end.descriptor(), &cause, sizeof cause) < 0 ? 1 : 127);
    }
    close(childs_end.release());
    if (child > 0 && detail::read_fully(report.descriptor(), std::as_writable_bytes(std::span(&cause, 1))) == 0)
      return child;
    if (child > 0) waitpid(child, nullptr, 0);
    throw detail::file_error("run " + detail::quote(command.front()), cause);
  }

  static bool is_running(pid_t child) noexcept {
    siginfo_t ended{};
    return waitid(P_PID, child, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid == 0;
  }

  /// Passes the worker's output on, but for the line with its address, and returns once the worker has ended.
  static void forward(pid_t child, const File& output, std::promise<std::string>& announced) noexcept {
    constexpr std::string_view greeting = "listening on ";
    bool greeted = false;
    std::string text;
    std::array<char, 4096> bytes{};
    // A process that the worker has started may keep the pipe open, so after the worker's end only a pipeful is read.
    int reads_left = 16;
    for (pollfd readable{output.descriptor(), POLLIN, 0}; reads_left > 0;) {
      const bool running = is_running(child);
      reads_left -= running ? 0 : 1;
      if (poll(&readable, 1, running ? 100 : 0) <= 0 && running) continue;
      const ssize_t count = readable.revents != 0 ? read(output.descriptor(), bytes.data(), bytes.size()) : 0;
      if (count <= 0) break;
      text.append(bytes.data(), static_cast<std::size_t>(count));
      const std::size_t start = greeted ? std::string::npos : text.find(greeting);
      if (const std::size_t end = text.find('\n', start); end != std::string::npos) {
        announced.set_value(text.substr(start + greeting.size(), end - start - greeting.size()));
        text.erase(start, end + 1 - start);
        greeted = true;
      }
      const std::size_t whole = greeted ? text.size() : text.rfind('\n') + 1;
      std::ignore = write(STDOUT_FILENO, text.data(), whole);
      text.erase(0, whole);
    }
    siginfo_t ended{};
    waitid(P_PID, child, &ended, WEXITED | WNOWAIT);
    if (!greeted) announced.set_value({});
  }

  const std::string name_;
  const detail::Instant born_ = std::chrono::steady_clock::now();
  std::shared_future<std::string> address_;
  std::jthread parent_;
  pid_t id_ = 0;
  std::optional<int> exit_code_;
};

bool started_as_worker(int argc, char** argv) noexcept { return argc > 1 && std::string_view(argv[1]) == "worker"; }

LocalWorkers::LocalWorkers(int count, LocalWorkerOptions options) : options_(std::move(options)) {
  constexpr int most = 4096;
  if (count < 0 || count > most) detail::refuse("the count of workers must be from 0 to {}, but is {}", most, count);
  DeviceName::of_task(options_.job, 0);
  for (int index = 0; index < count; ++index) processes_.push_back(spawn("127.0.0.1:0"));
  for (const auto& process : processes_) process->address(options_.timeout);
}

LocalWorkers::LocalWorkers(LocalWorkers&&) noexcept = default;
LocalWorkers& LocalWorkers::operator=(LocalWorkers&&) noexcept = default;
LocalWorkers::~LocalWorkers() = default;

std::unique_ptr<LocalWorkers::Process> LocalWorkers::spawn(const std::string& listen) const {
  std::vector<std::string> environment;
  for (char** variable = environ; *variable != nullptr; ++variable) environment.emplace_back(*variable);
  std::vector<std::string> command = options_.program;
  if (command.empty()) {
    std::error_code ignored;
    const std::string own = std::filesystem::read_symlink("/proc/self/exe", ignored);
    const std::string mark = fmt::format("{}={}", own_program_variable, own);
    if (std::ranges::find(environment, mark) != environment.end()) {
      detail::refuse<Code::failed_precondition>(
          "this process was started as a worker, and would start more: begin main with "
          "`if (coterie::started_as_worker(argc, argv)) return coterie::worker_main(argc, argv, ops);`");
    }
    environment.push_back(mark);
    command.push_back(own);
  }
  command.insert(command.end(), {"worker", "--listen", listen});
  const auto sets_level = [](const std::string& flag) { return flag.starts_with("--log-level"); };
  if (std::ranges::none_of(options_.flags, sets_level)) command.insert(command.end(), {"--log-level", "warning"});
  command.insert(command.end(), options_.flags.begin(), options_.flags.end());
  return std::make_unique<Process>(std::move(command), std::move(environment));
}

LocalWorkers::Process& LocalWorkers::process(int index) const {
  if (index >= 0 && index < std::ssize(processes_)) return *processes_[static_cast<std::size_t>(index)];
  detail::refuse<Code::not_found>("there is no worker {} among {}", index, processes_.size());
}

ClusterSpec LocalWorkers::cluster() const {
  ClusterSpec cluster;
  for (int index = 0; index < std::ssize(processes_); ++index) {
    if (!process(index).has_ended()) cluster.set(options_.job, index, process(index).address(options_.timeout));
  }
  return cluster;
}

ClusterSpec::Task LocalWorkers::add() {
  std::unique_ptr<Process> added = spawn("127.0.0.1:0");
  ClusterSpec::Task task{options_.job, static_cast<int>(processes_.size()), added->address(options_.timeout)};
  processes_.push_back(std::move(added));
  return task;
}

void LocalWorkers::restart(int index) {
  stop(index);
  std::unique_ptr<Process> next = spawn(process(index).address(options_.timeout));
  next->address(options_.timeout);
  processes_[static_cast<std::size_t>(index)] = std::move(next);
}

int LocalWorkers::stop(int index) { return process(index).end(SIGTERM); }

int LocalWorkers::kill(int index) { return process(index).end(SIGKILL); }

int LocalWorkers::process_id(int index) const { return process(index).id(); }

}  // namespace coterie
