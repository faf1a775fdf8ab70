#pragma once

#include <coterie/cluster/stats.hpp>

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "base/id_map.hpp"
#include "wire/messages.hpp"

namespace coterie::detail {

/// The rendezvous' numbered channels, which carry every put, fetch and copy. The client names each, and each carries
/// one value, so they need no budget or order of their own. Value and receiver may come in either order. On the strand.
class Transfers {
 public:
  using Receiver = std::function<void(Outcome)>;

  void receive(Id transfer, MemberId from, Receiver receiver) { match(transfer, {from, std::move(receiver), {}}); }
  void arrive(Id transfer, MemberId from, Outcome outcome) { match(transfer, {from, {}, std::move(outcome)}); }

  /// Fails the receivers that wait for a member for which `failure_of` gives a failure. With `drop_values`, what has
  /// arrived from it goes too.
  void fail(const std::function<FailurePtr(MemberId)>& failure_of, bool drop_values) {
    std::vector<Id> ending;
    open_.for_each([&](Id transfer, const Half& half) {
      if ((half.receiver || drop_values) && failure_of(half.from)) ending.push_back(transfer);
    });
    std::ranges::sort(ending);
    for (const Id transfer : ending) {
      const Half half = open_.take(transfer);
      if (half.receiver) half.receiver({.failure = failure_of(half.from)});
    }
  }

  bool has_arrived(Id transfer) { return open_.find(transfer) != nullptr; }

  void add_to(Stats& stats) {
    stats.channels += open_.size();
    open_.for_each([&](Id, const Half& half) { stats.buffered_bytes += carried_bytes(half.outcome.tensor); });
  }

 private:
  struct Half {
    MemberId from = 0;
    Receiver receiver;  // empty if this half is the value
    Outcome outcome;
  };

  void match(Id transfer, Half half) {
    const Half* other = open_.find(transfer);
    if (other == nullptr) {
      open_.insert(transfer, std::move(half));
    } else if (other->from == half.from && !other->receiver != !half.receiver) {
      Half first = open_.take(transfer);
      if (first.receiver) return first.receiver(std::move(half.outcome));
      half.receiver(std::move(first.outcome));
    } else if (half.receiver) {
      half.receiver({.failure = make_failure(Error(Code::internal, "two transfers have one id"))});
    }
  }

  IdMap<Half> open_;
};

}  // namespace coterie::detail
