#include "server/head.hpp"

#include <fmt/format.h>

#include "base/refuse.hpp"
#include "link/liveness.hpp"

namespace coterie::detail {

using namespace std::chrono_literals;

Head::Caller& Head::keep(const std::shared_ptr<Link>& link) {
  constexpr std::size_t most_callers = 65'536;
  if (const auto known = numbers_.find(link.get()); known != numbers_.end()) return callers_.at(known->second);
  if (link->ever_owned() || !link->open()) refuse<Code::failed_precondition>("this connection cannot serve a head");
  if (callers_.size() == most_callers)
    refuse<Code::resource_exhausted>("the head has {} workers and clients, which is the limit", most_callers);
  link->own({.on_message = [](DataMessage&& /*message*/) { refuse<Code::data_loss>("a head takes only calls"); },
             .on_drained = [] {},
             .on_broken = [](const Error& /*error*/) {},
             .allocator = std::make_shared<Allocator>(1)});
  watchers_.spawn(watch(shared_from_this(), link));
  return callers_[numbers_[link.get()] = next_number_++] = {link};
}

Async<> Head::watch(std::shared_ptr<Head> self, std::shared_ptr<Link> link) {
  for (Silence silence(head_patience); link->open() && !silence.beat(link->heard());)
    co_await attempt(within(Silence::beat_for(head_patience), link->ended()));
  link->cut(Error(Code::deadline_exceeded, "it fell silent"));
  const auto number = self->numbers_.extract(link.get());
  if (!number) co_return;
  const std::optional<Listing> worker = std::move(self->callers_.extract(number.mapped()).mapped().worker);
  if (!worker) co_return;
  log(self->log_, LogLevel::info, fmt::format("the worker at {} has left", worker->address));
  ++self->version_;
  self->changed_.notify();
}

void Head::enlist(const std::shared_ptr<Link>& link, Listing worker) {
  worker.address = Address::parse(worker.address).seen_through(Address::parse(link->peer())).str();
  Caller& caller = keep(link);
  if (caller.worker == worker) return;
  log(log_, LogLevel::info, fmt::format("a worker of job '{}' has joined from {}", worker.job, worker.address));
  caller.worker = std::move(worker);
  ++version_;
  changed_.notify();
}

Async<Reply> Head::list(std::shared_ptr<Head> self, std::shared_ptr<Link> link, std::uint64_t known_version) {
  self->keep(link);
  if (known_version == self->version_) co_await attempt(within(head_period, self->changed_.wait()));
  ListWorkers::Reply reply{self->version_};
  for (const auto& [number, caller] : self->callers_) {
    if (caller.worker) reply.workers.push_back(*caller.worker);
  }
  co_return reply;
}

void Head::close() {
  watchers_.cancel();
  numbers_.clear();
  for (const auto& [number, caller] : std::exchange(callers_, {}))
    caller.link->cut(Error(Code::unavailable, "the head has stopped"));
}

namespace {

/// Ends only by throwing.
Async<> enlist_on_one_link(const Enlistment* enlistment, Duration first_limit, std::function<void()> on_listed) {
  const LinkHold hold = co_await within(first_limit, Link::dial(enlistment->head, enlistment->links));
  for (Duration limit = first_limit;; limit = head_patience) {
    const Enlist request{enlistment->worker};
    co_await within(limit, hold.link()->call(request));
    on_listed();
    co_await attempt(within(head_period, hold.link()->ended()));
  }
}

}  // namespace

Async<> stay_enlisted(Enlistment enlistment, Promise<> listed) {
  enlistment.links.transport = Transport::tcp;
  const Clock& clock = Loop::of(co_await asio::this_coro::executor)->clock();
  const Instant deadline = later(clock.now(), enlistment.timeout);
  bool ever_listed = false;
  bool is_listed = false;
  Duration pause = 10ms;
  const std::function<void()> on_listed = [&] {
    if (!std::exchange(is_listed, true)) log(enlistment.log, LogLevel::info, "joined the head at " + enlistment.head);
    ever_listed = true;
    pause = 10ms;
    listed.set();
  };
  for (;; pause = std::min<Duration>(2 * pause, 500ms)) {
    const Duration limit =
        ever_listed ? head_patience : std::clamp<Duration>(deadline - clock.now(), 100ms, head_patience);
    const Result<> ended = co_await attempt(enlist_on_one_link(&enlistment, limit, on_listed));
    const Error& error = ended.error();
    if (std::exchange(is_listed, false)) {
      log(enlistment.log, LogLevel::warning,
          fmt::format("the head at {} is lost: {}", enlistment.head, error.message()));
    } else if (!ever_listed && (!is_retryable(error.code()) || clock.now() >= deadline)) {
      const bool late = is_retryable(error.code());
      const std::string when = late ? fmt::format(" within {} (connect_timeout)", describe(enlistment.timeout)) : "";
      listed.fail(Error(late ? Code::unavailable : error.code(),
                        fmt::format("cannot join the head at {}{}: {}", enlistment.head, when, error.message())));
      co_return;
    }
    co_await sleep(pause);
  }
}

}  // namespace coterie::detail
