#pragma once

#include <coterie/kernel/op.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace coterie::detail {

/// One run of a kernel away from the strand. It owns all that the kernel sees, so it may outlive its session.
struct Launch {
  /// Called once, from any thread.
  using Done = std::function<void(std::vector<Tensor> outputs, std::optional<Error> error)>;

  std::shared_ptr<const Op> op;
  std::shared_ptr<const Workplace> workplace;
  std::vector<Tensor> inputs;
  std::vector<Attribute> attributes;
  Done done;
};

/// Hands the run to the device's threads. If they drop it, or refuse it, it ends with an error.
void start(Launch launch) noexcept;

}  // namespace coterie::detail
