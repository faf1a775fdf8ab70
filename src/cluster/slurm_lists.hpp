#pragma once

// Slurm's compressed lists. Each reader throws `invalid_argument`, also for a list of more than `most_tasks` entries.

#include <string>
#include <string_view>
#include <vector>

namespace coterie::detail {

/// The largest cluster that an environment may describe.
constexpr int most_tasks = 1 << 16;

/// Expands a host list such as `n[009-011],r[1-2]n[1,3]`, in its order and with its zero padding.
std::vector<std::string> expand_host_list(std::string_view text);
/// Expands task counts such as `3(x2),1`, which gives 3, 3, 1. The limit `most_tasks` applies to their sum.
std::vector<int> expand_task_counts(std::string_view text);

}  // namespace coterie::detail
