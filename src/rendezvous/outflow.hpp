#pragma once

#include <coterie/base/promise.hpp>
#include <coterie/base/recycler.hpp>
#include <coterie/cluster/limits.hpp>

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <optional>

#include "base/id_map.hpp"
#include "base/sweeps.hpp"
#include "cluster/status_builder.hpp"
#include "wire/messages.hpp"

namespace coterie::detail {

/// What a value counts against a budget. Even an empty one costs something, so their number is bounded too.
constexpr std::size_t cost_of(std::size_t bytes) { return bytes + 256; }

/// The sending half of the named channels from this member to one other, without I/O. It numbers the values, and counts
/// each against its channel's budget and the peer's until the peer acknowledges it.
class Outflow {
 public:
  /// Tensors are never freed here, but moved to `dropped`. So call `fail` before destroying it.
  Outflow(MemberId peer, const Limits& limits, MessageSink& sink, std::vector<Tensor>& dropped)
      : peer_(peer), limits_(limits), sink_(sink), dropped_(dropped) {}

  MemberId peer() const noexcept { return peer_; }

  /// Chooses the channel for the two calls below, and says whether it has room. Throws `resource_exhausted` past the
  /// limit on channels.
  bool choose(StepId step, std::uint16_t source_device, std::uint16_t target_device, const std::string& name);
  /// Sends on the chosen channel, which must have room.
  void send(Tensor&& tensor) { emit(*recent_, std::move(tensor)); }
  /// Queues a send until the chosen channel has room. It is dropped if it has been cancelled by then.
  void wait_to_send(Tensor tensor, Promise<> accepted);
  /// Drops the waiting sends that have been cancelled, now or soon: see `Sweeps`.
  void drop_cancelled();

  void on_acks(const Acks& acks);
  /// After the link was reset, any unacknowledged value may be lost: `failure` is sent again in the place of each, and
  /// the receiver keeps whichever it has first.
  void resend_as(const FailurePtr& failure);
  /// Fails the sends that wait on `step`, or on any. Accepted values still go, unless `drop_accepted`.
  void fail(std::optional<StepId> step, const Error& error, bool drop_accepted);

  /// The bytes of the tensors that are kept until the peer pulls them.
  std::size_t held_bytes() const noexcept;
  bool holds_any() const noexcept { return !held_.empty(); }
  /// The names of some channels whose values the peer has not acknowledged, for a message. Empty if there are none.
  std::string unacknowledged() const;
  void add_to(StatusBuilder& status) const;

 private:
  struct Waiting {
    Tensor tensor;
    Promise<> accepted;
    Instant since = coarse_now();
  };
  struct Budget {
    std::size_t used = 0;
    std::list<Waiting> waiting;
  };
  using Channels = RecycledMap<Channel, Budget>;
  struct Unacked {
    Channels::iterator channel{};
    std::size_t cost = 0;
    bool eager = false;
  };

  bool has_room(const Budget& budget) const noexcept { return budget.used < limits_.channel_bytes; }
  void open(const Channel& channel);
  void emit(Channels::iterator channel, Tensor&& tensor);
  void admit_waiting(Channels::iterator channel);
  void ask_to_ack_now();
  void drop_held(std::optional<StepId> step);

  const MemberId peer_;
  const Limits& limits_;
  MessageSink& sink_;
  std::vector<Tensor>& dropped_;
  Channels channels_;
  /// The channel that was sent on last, which is kept even while nothing is on it.
  std::optional<Channels::iterator> recent_;
  IdMap<Unacked> unacked_;
  /// The tensors of the values in `unacked_` that the peer has yet to pull, by serial.
  std::map<std::uint64_t, Tensor> held_;
  std::uint64_t next_serial_ = 1;
  std::size_t eager_bytes_ = 0;
  bool asked_to_ack_ = false;
  /// The sends that wait, on all channels.
  std::size_t waiting_ = 0;
  Sweeps sweeps_;
};

}  // namespace coterie::detail
