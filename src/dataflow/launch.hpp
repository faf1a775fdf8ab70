#pragma once

#include <coterie/kernel/op.hpp>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/strand.hpp"

namespace coterie::detail {

/// An instruction's attributes, with whatever keeps them alive.
struct SharedAttributes {
  std::span<const Attribute> list{};
  std::shared_ptr<const void> owner{};
};

/// When a kernel ran, for tracing and metrics. Each is in the clock's own ticks, and zero until then.
struct Stopwatch {
  explicit Stopwatch(std::shared_ptr<const Strand> owner) noexcept : strand(std::move(owner)) {}

  Instant::rep read() const { return strand->clock().now().time_since_epoch().count(); }

  const std::shared_ptr<const Strand> strand;
  std::atomic<Instant::rep> start{0};
  std::atomic<Instant::rep> end{0};
};

/// One run of a kernel that does not end at once. It owns all that the kernel sees, so it may outlive its session.
struct Launch {
  /// Called once, from any thread.
  using Done = std::function<void(std::vector<Tensor> outputs, std::optional<Error> error)>;

  std::shared_ptr<const Op> op;
  std::shared_ptr<const DeviceContext> device_context;
  std::shared_ptr<StepScope> step;
  std::vector<Tensor> inputs;
  SharedAttributes attributes;
  Done done;
  std::shared_ptr<Stopwatch> stopwatch{};
  /// See `Invocation::updates`.
  std::uint64_t updates = 0;
  std::shared_ptr<CallState> call{};
  std::shared_ptr<void> shared_turn{};
  /// See `Threads::submit`.
  bool brief = false;
};

/// Hands a plain kernel to the device's threads. If they drop it, or refuse it, it ends with an error.
void start(Launch launch) noexcept;

/// Starts a coroutine kernel, which holds no thread while it waits. Destroying the scope cancels it.
std::unique_ptr<Scope> start_coroutine(Launch launch, const std::shared_ptr<Strand>& strand, bool on_strand);

}  // namespace coterie::detail
