#pragma once

#include <coterie/cluster/cluster_spec.hpp>

#include <cstdint>

namespace coterie::detail {

/// Lets two updates that both began from `Context::cluster` keep each other's changes.
struct ClusterEdits {
  /// `cluster`, which from now on records its edits for that context.
  static ClusterSpec begin(ClusterSpec cluster, std::uint64_t context) {
    cluster.origin_ = context;
    cluster.edited_.clear();
    return cluster;
  }

  /// What an update to `given` means, if the cluster was `at_call` when it was called and is `present` now.
  static ClusterSpec apply(const ClusterSpec& given, std::uint64_t context, const ClusterSpec& at_call,
                           ClusterSpec present) {
    // An old cluster with no edits is a way back to that cluster.
    if (given.origin_ != context || (given.edited_.empty() && given != at_call)) return given;
    for (const auto& [job, index] : given.edited_) {
      if (given.contains(job, index)) {
        present.set(job, index, given.address(job, index));
      } else if (present.contains(job, index)) {
        present.erase(job, index);
      }
    }
    return present;
  }
};

}  // namespace coterie::detail
