#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/client/device.hpp>
#include <coterie/rendezvous/rendezvous.hpp>

#include <atomic>
#include <cstdint>
#include <memory>

namespace coterie {
namespace detail {
struct StepState;
}

/// A scope with its own id, rendezvous and resources on every task that it touches. Copies share it and are counted:
/// it ends when the last has been ended or dropped. Handles that it made stay valid. Usable from any thread.
class Step {
 public:
  Step() = default;
  Step(const Step& other) noexcept;
  Step(Step&& other) noexcept;
  Step& operator=(Step other) noexcept;
  ~Step();

  /// Unique in its context, and never zero.
  std::uint64_t id() const;
  /// The device as `Context::device` finds it, but its ops run in this step. Once that has ended they throw `aborted`.
  /// `Handle::device` never gives such a device.
  Device device(const DeviceName& name) const;
  /// A copy of `device` whose ops run in this step.
  Device device(const Device& device) const;
  /// The client's end of the step's rendezvous.
  Rendezvous rendezvous() const;

  /// On every task: the step's queued and later ops do not start, its waiting ones end, running kernels see
  /// `Call::stop_requested`, and all of them and its rendezvous give `cancelled`. It returns at once.
  void cancel() const;
  /// Gives up this copy's share. If that was the last, it waits for the step's ops, but not for lost tasks, and then
  /// its resources and unreceived tensors go, on every task. Cancelling the wait does not stop that.
  Async<> end() const;

  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  friend struct detail::ClientAccess;
  friend class Context;

  static Async<> finish(Step share);

  std::shared_ptr<detail::StepState> state_;
  mutable std::atomic<bool> counted_{false};
};

}  // namespace coterie
