#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/cluster/device_name.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace coterie {

namespace detail {
struct ClusterEdits;
}

/// Which tasks make up a cluster, and where each listens. A job's indices may have gaps.
class ClusterSpec {
 public:
  /// One task: its job, its index there, and the `HOST:PORT` at which others reach it.
  struct Task {
    std::string job;
    int index = 0;
    std::string address;

    /// `/job:JOB/replica:0/task:INDEX`.
    DeviceName name() const { return DeviceName::of_task(job, index); }

    friend bool operator==(const Task&, const Task&) = default;
  };

  /// Reads the short form, `worker=h1:7070,h2:7070;ps=h3:7070`, or JSON: an object of jobs, or a whole `TF_CONFIG`.
  ///
  /// In the short form `5@h1:7070` is task 5, and the addresses after it count on from there; a line break ends a job
  /// as `;` does, unless it follows `,` or `=`; and `#` starts a comment. The text may be UTF-8 or UTF-16. Throws
  /// `invalid_argument`, naming the field, for anything else, for a cluster with no task, and as `validate` does;
  /// also past the limits of `SpecReader`.
  static ClusterSpec parse(std::string_view text);
  /// As `parse`, but `spec` may also be the path of a file that holds the text. Throws `not_found` for a missing one.
  static ClusterSpec load(std::string_view spec);

  /// Adds a task or moves it. Throws `invalid_argument` for a job that no device name can hold, a negative index, or
  /// an address that is not `HOST:PORT` with a port above zero. Two tasks may share an address until `validate`.
  void set(std::string_view job, int index, std::string_view address);
  /// Removes a task, and its job with the last one. Throws `not_found` if there is no such task.
  void erase(std::string_view job, int index);

  /// Whether there is such a task.
  bool contains(std::string_view job, int index) const noexcept;
  /// The task's address. Throws `not_found`, saying whether the job or the index is unknown.
  std::string address(std::string_view job, int index) const;
  /// The jobs' names, sorted.
  std::vector<std::string> jobs() const;
  /// Every task, sorted by job and then by index.
  std::vector<Task> tasks() const;
  /// One job's tasks, sorted by index; none if there is no such job.
  std::vector<Task> tasks(std::string_view job) const;
  /// The number of tasks.
  std::size_t size() const noexcept;
  bool empty() const noexcept { return jobs_.empty(); }

  /// Throws `invalid_argument`, naming both tasks, if two have one address.
  void validate() const;

  /// The short form, which `parse` reads back.
  std::string str() const;
  /// The value of `TF_CONFIG`'s `cluster`: a job is a list or, if its indices have gaps, a map.
  std::string to_json() const;

  friend bool operator==(const ClusterSpec& a, const ClusterSpec& b) { return a.jobs_ == b.jobs_; }

 private:
  friend struct detail::ClusterEdits;

  std::map<std::string, std::map<int, std::string>, std::less<>> jobs_;
  /// The context whose `cluster` gave this, or zero, and the tasks that have been set or erased since.
  std::uint64_t origin_ = 0;
  std::set<std::pair<std::string, int>> edited_;
};

/// What TensorFlow's `TF_CONFIG` variable tells a process: the cluster, and its own place in it.
struct TfConfig {
  /// Every task of the cluster.
  ClusterSpec cluster;
  /// This process's task. Its address is empty for an `evaluator` that the cluster does not list.
  ClusterSpec::Task task;

  /// Reads `cluster`, `task.type` and `task.index` (a number or a numeric string), and ignores other keys. Throws
  /// `invalid_argument`, naming the field, if one is missing or the task is not in the cluster.
  static TfConfig parse(std::string_view json);
};

/// Reads clusters within limits of your choice. `ClusterSpec::parse`, `ClusterSpec::load` and `TfConfig::parse` use the
/// default limits. Past a limit the reader throws `invalid_argument`, which names the limit.
struct SpecReader {
  /// The most tasks in a cluster.
  std::size_t max_tasks = 65'536;
  /// The longest text or file.
  std::size_t max_bytes = std::size_t{16} << 20U;

  /// As `ClusterSpec::parse`.
  ClusterSpec parse(std::string_view text) const;
  /// As `ClusterSpec::load`.
  ClusterSpec load(std::string_view spec) const;
  /// As `TfConfig::parse`.
  TfConfig parse_tf_config(std::string_view json) const;
};

}  // namespace coterie
