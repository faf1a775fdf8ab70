#pragma once

// What the client's public types point to. All of it may outlive the loop, so none of it touches Asio.

#include <coterie/client/context.hpp>
#include <coterie/client/outbox.hpp>

#include <atomic>
#include <memory>
#include <vector>

namespace coterie::detail {

class Driver;

struct ContextState {
  ContextState(const asio::any_io_executor& executor, const ContextOptions& options);
  ContextState(const ContextState&) = delete;
  ContextState& operator=(const ContextState&) = delete;
  ~ContextState();

  const std::shared_ptr<Strand> strand;
  const std::shared_ptr<Outbox> outbox;
  const Placement placement;
  const Mode mode;
  const LogSink placement_log;

  // Set while connecting.
  std::weak_ptr<Driver> driver;  // locked only on the strand
  std::shared_ptr<Exchange> exchange;
  std::string host;

  std::atomic<bool> closed{false};
};

struct DeviceState {
  std::shared_ptr<ContextState> context;
  std::shared_ptr<Post> post;
  std::uint16_t index = 0;
  DeviceName name;
};

struct HandleState {
  /// A silent copy on another device. It lasts as long as the handle does.
  struct Mirror {
    std::shared_ptr<Member> member;
    std::uint16_t device = 0;
    Id id = 0;
    std::uint64_t faults = 0;
  };

  explicit HandleState(std::shared_ptr<const DeviceState> place) noexcept : device(std::move(place)) {}
  HandleState(const HandleState&) = delete;
  HandleState& operator=(const HandleState&) = delete;
  ~HandleState();

  const std::shared_ptr<const DeviceState> device;
  // Set when the op is issued.
  std::shared_ptr<Member> member;
  Id id = 0;
  /// Guarded by the outbox's lock.
  std::vector<Mirror> mirrors;
};

struct ClientAccess {
  template <class Public>
  static auto& state(Public& object) noexcept {
    return object.state_;
  }
  template <class Public, class State>
  static Public make(State state) {
    Public object;
    object.state_ = std::move(state);
    return object;
  }
};

/// Throws `failed_precondition` for an empty device.
const std::shared_ptr<const DeviceState>& state_of(const Device& device);
/// The member that the device means now. Throws `not_found` if a replacement has no such device.
const std::shared_ptr<Member>& member_of(const DeviceState& device, const Outbox::Writer& locked);

}  // namespace coterie::detail
