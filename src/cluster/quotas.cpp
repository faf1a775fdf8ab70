#include <coterie/cluster/quotas.hpp>

#include <coterie/tensor/shape.hpp>

#include <cstdint>

#include "base/refuse.hpp"

namespace coterie::detail {

void check(const Quotas& quotas) {
  const auto require = [](std::string_view name, std::size_t value, std::size_t least, std::size_t most = SIZE_MAX) {
    if (value >= least && value <= most) return;
    refuse("the quota {} is {}, but must be at {} {}", name, value, value < least ? "least" : "most",
           value < least ? least : most);
  };
  require("tensor_bytes", quotas.tensor_bytes, 1);
  require("tensor_rank", quotas.tensor_rank, 1, Shape::max_rank);
  require("frame_bytes", quotas.frame_bytes, 2 * batch_reserve, std::size_t{1} << 30U);
  require("batch_ops", quotas.batch_ops, 256);
  require("function_ops", quotas.function_ops, 1);
  require("contexts", quotas.contexts, 1);
  require("handles", quotas.handles, 1);
  require("strangers", quotas.strangers, 1);
}

}  // namespace coterie::detail
