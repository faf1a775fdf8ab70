// The driver's part in workers that come and go by themselves: those that a head lists, and lost ones that a pool wants
// back.

#include <algorithm>

#include <fmt/format.h>

#include "client/driver.hpp"
#include "cluster/address.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

constexpr Duration shortest_pause = 10ms;
constexpr Duration longest_pause = 1s;

/// These links carry a few calls and nothing else.
LinkOptions for_calls(LinkOptions options) {
  options.transport = Transport::tcp;
  return options;
}

/// Every change counts as an update, so an address is only tried in one if something answers there.
Async<Result<Done>> probe(std::string address, LinkOptions options) {
  return attempt(within(2s, call_once<Done>(std::move(address), for_calls(std::move(options)), Ping{})));
}

}  // namespace

Async<> Driver::follow(std::shared_ptr<Driver> self, std::string head) {
  head = Address::parse(head).str();
  const Instant deadline = later(self->strand_->clock().now(), self->options_.connect_timeout);
  std::string cause = "it did not answer";
  for (Duration pause = shortest_pause;; pause = std::min<Duration>(2 * pause, 100ms)) {
    const Result<> listed =
        co_await attempt(within(deadline - self->strand_->clock().now(), watch_head(self, head, true)));
    if (listed) break;
    const Error& error = listed.error();
    if (!is_retryable(error.code()))
      throw Error(error.code(), fmt::format("the head at {}: {}", head, error.message()));
    if (error.code() != Code::deadline_exceeded) cause = error.message();
    if (self->strand_->clock().now() >= deadline) {
      throw Error(Code::unavailable, fmt::format("cannot reach the head at {} within {} (connect_timeout): {}", head,
                                                 describe(self->options_.connect_timeout), cause));
    }
    co_await sleep(pause);
  }
  co_await catch_up(self, true);
  self->background_.spawn(watch_head(self, std::move(head), false));
  self->on_reconnect_wanted();
}

/// Keeps `listed_` as the head has it. With `once` it asks only once, and throws what goes wrong.
Async<> Driver::watch_head(std::shared_ptr<Driver> self, std::string head, bool once) {
  const Address seen_at = Address::parse(head);
  bool reachable = true;
  for (Duration pause = shortest_pause;; pause = std::min(2 * pause, longest_pause)) {
    try {
      const LinkHold hold = co_await within(head_patience, Link::dial(head, for_calls(self->link_options_)));
      for (std::uint64_t version = 0;; version = self->listed_.version) {
        self->listed_ = co_await within(head_patience, hold.link()->call(ListWorkers{version}));
        for (Listing& worker : self->listed_.workers)
          worker.address = Address::parse(worker.address).seen_through(seen_at).str();
        if (once) co_return hold.link()->close(Error(Code::cancelled, "the question has been answered"));
        if (self->listed_.version != version) self->wake_follower();
        reachable = true;
        pause = shortest_pause;
      }
    } catch (const Error& error) {
      if (once || self->closed_) throw;
      if (std::exchange(reachable, false))
        log(self->options_.log, LogLevel::warning, fmt::format("the head at {} is lost: {}", head, error.message()));
    }
    co_await sleep(pause);
  }
}

void Driver::on_reconnect_wanted() {
  if (!std::exchange(follower_started_, true)) background_.spawn(keep_up(shared_from_this()));
  wake_follower();
}

void Driver::wake_follower() {
  follower_behind_ = true;
  follower_woken_.notify();
}

Async<> Driver::keep_up(std::shared_ptr<Driver> self) {
  for (Duration pause = shortest_pause; !self->closed_;) {
    self->follower_behind_ = false;
    const Result<bool> complete = co_await attempt(catch_up(self, false));
    if (!complete && !self->closed_) log(self->options_.log, LogLevel::warning, complete.error().what());
    if (complete && *complete) {
      pause = shortest_pause;
      if (!self->follower_behind_) co_await self->follower_woken_.wait();
      continue;
    }
    // A change that has failed to add a task wakes this coroutine too, so only a later one may end the pause.
    const std::uint64_t version = self->listed_.version;
    co_await sleep(shortest_pause);
    if (self->listed_.version == version) co_await attempt(within(pause, self->follower_woken_.wait()));
    pause = std::min(2 * pause, longest_pause);
  }
}

/// The workers that the context should have, and lacks. One of a pool has no `incarnation`.
std::vector<Listing> Driver::absent_workers() const {
  std::set<std::string> addresses;
  std::set<std::uint64_t> incarnations;
  for (const auto& [id, member] : members_) {
    if (member->failure) continue;
    addresses.insert(member->address);
    incarnations.insert(member->incarnation);
  }
  std::vector<Listing> absent;
  for (const Listing& worker : listed_.workers) {
    if (!incarnations.contains(worker.incarnation) && !dismissed_.contains(worker.incarnation) &&
        addresses.insert(worker.address).second)
      absent.push_back(worker);
  }
  for (const auto& [id, member] : members_) {
    if (member->failure && !member->is_alias && !followed_.contains(member->address) &&
        calls_->reconnects(member->task) && addresses.insert(member->address).second)
      absent.push_back({member->task.job().value_or(""), member->address});
  }
  return absent;
}

std::vector<DeviceName> Driver::unlisted_losses() const {
  std::vector<DeviceName> tasks;
  for (const auto& [id, member] : members_) {
    const auto is_it = [&lost = *member](const Listing& worker) {
      return worker.address == lost.address && worker.job == lost.task.job();
    };
    if (member->failure && followed_.contains(member->address) && std::ranges::none_of(listed_.workers, is_it))
      tasks.push_back(member->task);
  }
  return tasks;
}

/// Makes at most one change, and says whether the cluster is then as it should be.
Async<bool> Driver::catch_up(std::shared_ptr<Driver> self, bool first) {
  const std::vector<Listing> absent = self->absent_workers();
  std::vector<Async<Result<Done>>> probes;
  probes.reserve(absent.size());
  for (const Listing& worker : absent) probes.push_back(probe(worker.address, self->link_options_));
  const std::vector<Result<Done>> answers = co_await all(std::move(probes));

  std::vector<Listing> there;
  Change change{.first = first, .lost_at = std::set<std::string>(), .required = Change::Required::none};
  for (std::size_t i = 0; i < absent.size(); ++i) {
    if (answers[i]) {
      change.lost_at->insert(there.emplace_back(absent[i]).address);
    } else if (absent[i].incarnation != 0 && self->unreachable_.insert(absent[i].address).second) {
      log(self->options_.log, LogLevel::warning,
          fmt::format("cannot reach the listed worker at {}: {}", absent[i].address, answers[i].error().message()));
    }
  }
  change.edit = [&](ClusterSpec& cluster) {
    const std::vector<DeviceName> leaving = self->unlisted_losses();
    for (const DeviceName& task : leaving) cluster.erase(task.job().value_or(""), task.task().value_or(0));
    for (const Listing& worker : there) {
      if (worker.incarnation == 0) continue;
      cluster.set(worker.job, self->index_for(cluster, worker.job, worker.address), worker.address);
      self->followed_.insert(worker.address);
    }
    return !there.empty() || !leaving.empty();
  };
  if (!there.empty() || !self->unlisted_losses().empty()) co_await apply(self, std::move(change));
  std::set<std::string> addresses;
  for (const auto& [id, member] : self->members_) addresses.insert(member->address);
  std::erase_if(self->followed_, [&](const std::string& address) { return !addresses.contains(address); });
  const bool complete = self->absent_workers().empty() && self->unlisted_losses().empty();
  if (complete) self->unreachable_.clear();
  co_return complete;
}

}  // namespace coterie::detail
