#pragma once

#include <coterie/base/strand.hpp>
#include <coterie/kernel/op.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace coterie::detail {

/// An instruction's attributes, with whatever keeps them alive.
struct SharedAttributes {
  std::span<const Attribute> list{};
  std::shared_ptr<const void> owner{};
};

/// One run of a kernel that does not end at once. It owns all that the kernel sees, so it may outlive its session.
struct Launch {
  /// Called once, from any thread.
  using Done = std::function<void(std::vector<Tensor> outputs, std::optional<Error> error)>;

  std::shared_ptr<const Op> op;
  std::shared_ptr<const Workplace> workplace;
  std::shared_ptr<StepScope> step;
  std::vector<Tensor> inputs;
  SharedAttributes attributes;
  Done done;
};

/// Hands a plain kernel to the device's threads. If they drop it, or refuse it, it ends with an error.
void start(Launch launch) noexcept;

/// The same for a coroutine kernel, which holds no thread while it waits. Destroying the scope cancels it.
std::unique_ptr<Scope> start_coroutine(Launch launch, const std::shared_ptr<Strand>& strand, bool on_strand);

}  // namespace coterie::detail
