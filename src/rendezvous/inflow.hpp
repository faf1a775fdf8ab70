#pragma once

#include <coterie/base/promise.hpp>
#include <coterie/base/recycler.hpp>
#include <coterie/cluster/limits.hpp>
#include <coterie/cluster/stats.hpp>
#include <coterie/tensor/elements.hpp>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <string>

#include "base/sweeps.hpp"
#include "cluster/status_builder.hpp"
#include "memory/lease.hpp"
#include "rendezvous/channel_names.hpp"
#include "wire/data_codec.hpp"

namespace coterie::detail {

struct Delivery {
  Place from;
  /// It may be `leased`, from any call.
  Tensor tensor;
};

/// The memory of a `recv_into`, or the type of a `recv<T>`. The receive is given only a value that fits. `recv_into`
/// copies that unless it is in place.
struct Destination {
  Elements elements;
  /// Without one, no value is read straight into the memory.
  std::shared_ptr<Lease> lease{};
  /// If set, `elements` is unused.
  const std::string* signature = nullptr;
};

/// The receiving half of all named channels to this member, without I/O. It matches values with waiters, in the order
/// of each, and tells senders what has been taken.
class Inflow {
 public:
  /// The channels of one name to one device, from whichever source.
  struct Key {
    StepId step = 0;
    std::uint16_t device = 0;
    std::string name{};

    friend auto operator<=>(const Key&, const Key&) = default;
  };

  /// Tensors are never freed here, but moved to `dropped`.
  Inflow(MemberId self, const Limits& limits, MessageSink& sink, std::vector<Tensor>& dropped)
      : self_(self), limits_(limits), sink_(sink), dropped_(dropped) {}

  /// Receives from `from` or, if that is empty, from each source in turn. False, with nothing done, if `only_arrived`
  /// and no value is there for it.
  bool receive(StepId step, std::uint16_t device, const std::string& name, std::optional<Place> from,
               Promise<Delivery> promise, bool only_arrived, const Destination* destination);
  /// Drops the waiters that have been cancelled, now or soon: see `Sweeps`.
  void drop_cancelled(const Key& key);

  /// The memory of the receive that is to get a value whose bytes are about to come, if that is known and it fits.
  Tensor place_for(MemberId from, const Value& value, const Payload& payload);
  /// A value that is `unwanted` is acknowledged and dropped.
  void on_value(MemberId from, Value&& value, bool unwanted);
  void on_ack_now(MemberId from);
  /// Acks are delayed and batched, to save messages. This sends the delayed ones for `member`, or for everyone.
  void flush_acks(std::optional<MemberId> member);

  /// Fails the values that are still on their way from `member`, and the receivers that wait for that member.
  void interrupt(MemberId member, const FailurePtr& failure);
  /// Drops the values that have arrived from `member`, and its `Source`.
  void forget(MemberId member);
  /// Fails the waiters that would take any source.
  void fail_any_source_waiters(const Error& error);
  /// Drops the values and fails the waiters of `step`, or of every step.
  void fail(std::optional<StepId> step, const Error& error);

  /// Adds the channels that hold values.
  void add_unreceived(ChannelNames& names) const;
  void add_to(Stats& stats) const;
  void add_to(StatusBuilder& status) const;

 private:
  enum class State : std::uint8_t { offered, arriving, arrived };
  struct Arrival {
    std::uint64_t serial = 0;
    State state = State::arrived;
    Outcome outcome{};
  };
  struct Waiter {
    std::optional<Place> from;
    Promise<Delivery> promise;
    std::optional<Destination> destination{};
    Instant since = coarse_now();
  };
  using Queues = RecycledMap<Place, std::deque<Arrival, Recycled<Arrival>>>;  // none is empty
  struct Inbox {
    Queues queues;
    std::list<Waiter, Recycled<Waiter>> waiters;
    Place last_served{};
    Sweeps sweeps{};
  };
  using Inboxes = RecycledMap<Key, Inbox>;
  struct Source {
    std::uint64_t highest_serial = 0;
    Acks acks{};
    std::size_t unacked_bytes = 0;
    bool ack_now = false;
  };

  /// Finds or makes the inbox, and makes it `recent_`.
  Inboxes::iterator open(StepId step, std::uint16_t device, const std::string& name);
  static bool offer(const Waiter& waiter, Place sender, Tensor& tensor);
  void match(Inboxes::iterator place);
  bool hand_over(Inboxes::iterator place, Place sender, Value& value, Source& source);
  Queues::iterator next_for(Inbox& inbox, const Waiter& waiter);
  bool front_has_arrived(Queues::iterator queue);
  void acknowledge(MemberId from, std::uint64_t serial, std::size_t bytes) {
    acknowledge(from, sources_[from], serial, bytes);
  }
  void acknowledge(MemberId from, Source& source, std::uint64_t serial, std::size_t bytes);
  void send_acks(MemberId member, Source& source);

  const MemberId self_;
  const Limits& limits_;
  MessageSink& sink_;
  std::vector<Tensor>& dropped_;
  Inboxes inboxes_;
  /// The inbox that was used last, which is kept even while it is empty.
  std::optional<Inboxes::iterator> recent_;
  std::map<MemberId, Source> sources_;
};

}  // namespace coterie::detail
