#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/clock.hpp>
#include <coterie/cluster/cluster_spec.hpp>

#include <memory>
#include <string>
#include <vector>

namespace coterie {

/// Whether `LocalWorkers` has started this process, whose `main` should then return `worker_main`.
bool started_as_worker(int argc, char** argv) noexcept;

/// For `LocalWorkers`.
struct LocalWorkerOptions {
  /// The program and its first arguments, such as `{"coterie"}`, to which `worker` and its flags are added. If empty it
  /// is this program itself, whose `main` must begin so: `if (started_as_worker(argc, argv)) return worker_main(argc,
  /// argv, ops);`.
  std::vector<std::string> program{};
  /// More flags of `coterie worker`, such as `{"--threads", "1"}`.
  std::vector<std::string> flags{};
  /// The job of their tasks.
  std::string job = "worker";
  /// How long a worker may take to start.
  Duration timeout = std::chrono::seconds(60);
};

/// Worker processes on this host's loopback address. They end with this object, and with this process however that
/// ends. What they print goes where this process's output goes.
///
/// Its calls block, for some milliseconds each, and must come from one thread at a time. Those that take an `index`
/// throw `not_found` for one that it has not given.
class LocalWorkers {
 public:
  /// Returns once tasks 0 to `count - 1` serve. Throws `not_found` or `permission_denied` if the program cannot be run,
  /// and `unavailable` if a worker ends, or does not serve in time.
  explicit LocalWorkers(int count, LocalWorkerOptions options = {});
  LocalWorkers(LocalWorkers&&) noexcept;
  LocalWorkers& operator=(LocalWorkers&&) noexcept;
  /// Kills them.
  ~LocalWorkers();

  /// The workers that have been neither stopped nor killed through this object.
  ClusterSpec cluster() const;
  /// Starts one more, under the next index.
  ClusterSpec::Task add();
  /// Stops that worker, unless it has ended, and starts another at its address.
  void restart(int index);
  /// Has the worker drain, as SIGTERM does, and waits for its end. Gives its exit code, or 128 plus the signal that
  /// ended it.
  int stop(int index);
  /// Like `stop`, but ends it at once, as SIGKILL does.
  int kill(int index);
  /// Its process id, for other signals.
  int process_id(int index) const;

 private:
  class Process;

  Process& process(int index) const;
  std::unique_ptr<Process> spawn(const std::string& listen) const;

  LocalWorkerOptions options_;
  std::vector<std::unique_ptr<Process>> processes_;
};

}  // namespace coterie
