#pragma once

// The readers behind `ClusterSpec::parse`. Each takes UTF-8, throws `invalid_argument`, and leaves to its caller the
// checks on the cluster as a whole.

#include <coterie/cluster/cluster_spec.hpp>

#include <string_view>

namespace coterie::detail {

ClusterSpec read_short_form(std::string_view text);
/// An object of jobs, or a whole `TF_CONFIG`.
ClusterSpec read_json_cluster(std::string_view text);
TfConfig read_tf_config(std::string_view text);

}  // namespace coterie::detail
