#pragma once

#include <coterie/cluster/cluster_spec.hpp>

#include <string>
#include <vector>

#include "process.hpp"

namespace support {

/// `coterie worker` processes on loopback, which end with this object.
class Workers {
 public:
  /// Returns once all of them serve. `program` is the path of `coterie`, and each worker is given `options`.
  Workers(const std::string& program, int count, const std::vector<std::string>& options = {});

  /// The workers, as the tasks of the job `worker`.
  const coterie::ClusterSpec& cluster() const noexcept { return cluster_; }
  Process& process(std::size_t task) { return processes_.at(task); }

 private:
  std::vector<Process> processes_;
  coterie::ClusterSpec cluster_;
};

}  // namespace support
