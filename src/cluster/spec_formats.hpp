#pragma once

// The readers behind `ClusterSpec::parse`. Each takes UTF-8, throws `invalid_argument`, and leaves to its caller the
// checks on the cluster as a whole.

#include <coterie/cluster/cluster_spec.hpp>

#include <cstddef>
#include <string>
#include <string_view>

namespace coterie::detail {

/// Counts the tasks that a reader meets, and refuses the one that is past the limit.
class TaskCount {
 public:
  explicit TaskCount(std::size_t most) : most_(most) {}

  void add() {
    if (++count_ <= most_) return;
    throw Error(Code::invalid_argument,
                "the cluster has more than the limit of " + std::to_string(most_) + " tasks (max_tasks)");
  }

 private:
  std::size_t most_;
  std::size_t count_ = 0;
};

ClusterSpec read_short_form(std::string_view text, std::size_t max_tasks);
/// Reads an object of jobs, or a whole `TF_CONFIG`.
ClusterSpec read_json_cluster(std::string_view text, std::size_t max_tasks);
TfConfig read_tf_config(std::string_view text, std::size_t max_tasks);

}  // namespace coterie::detail
