#include "remote/scheduler.hpp"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "base/scoped_flag.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

/// How long a call waits behind others at one worker, or for the holder of its handles, while another worker is free.
constexpr Duration review_period = 10ms;
/// How long a suspect waits for a worker that is idle, or for the pool to have a second one; and how long one that has
/// been lost only once may keep threads idle.
constexpr Duration suspect_patience = 1s;
/// How long suspects take turns on two workers. After that they may be waiting for each other.
constexpr Duration longest_turns = 1min;

}  // namespace

std::shared_ptr<Scheduler> Scheduler::start(std::shared_ptr<CallPort> port, DeviceName tasks,
                                            const PoolOptions& options) {
  auto self = std::make_shared<Scheduler>(std::move(port), std::move(tasks), options);
  self->port_->subscribe(self, self->tasks_, options.reconnect);
  if (self->port_->on_strand()) self->on_workers_changed();
  return self;
}

void Scheduler::submit(const CallPtr& call, const CallOptions& options) {
  const bool at_once = port_->on_strand() && !busy_ && !has_mail_.load(std::memory_order_relaxed);
  bool is_first = false;
  try {
    port_->prepare(*call, options);
    call->listener = shared_from_this();
    is_first = inbox_.add(at_once ? nullptr : &call);
  } catch (const Error& error) {
    call->listener.reset();
    return call->fail(error);
  }
  if (options.timeout != Duration::zero()) port_->watch_deadline(call);
  if (is_first) {
    has_mail_.store(true, std::memory_order_relaxed);
    port_->post([self = shared_from_this()] { self->take_inbox(); });
  }
  if (!at_once) return;
  {
    const ScopedFlag busy(busy_);
    enqueue(call);
  }
  port_->send_early();
}

void Scheduler::take_inbox() {
  const ScopedFlag busy(busy_);
  has_mail_.store(false, std::memory_order_relaxed);
  if (!subscribed_) workers_.update(port_->workers(tasks_));
  for (CallPtr& call : inbox_.take()) enqueue(std::move(call));
}

void Scheduler::enqueue(CallPtr call) {
  if (call->has_ended()) return;
  last_queued_ = std::max(last_queued_, call->id);
  if (stranded_since_) {  // calls that have been given up do not count as waiting
    while (!queue_.empty() && queue_.front()->has_ended()) queue_.pop_front();
    if (queue_.empty() && suspects_.empty()) {
      stranded_since_.reset();
      review_.reset();
    }
  }
  Worker* holder = nullptr;
  if (!call->handles().empty()) {
    std::map<std::uint32_t, std::size_t> counts;
    std::size_t most = 0;
    for (const Handle& handle : call->handles()) {
      Worker* worker = workers_.find(port_->holder_of(handle));
      if (worker == nullptr || worker->leaving || ++counts[worker->number] <= most) continue;
      holder = worker;
      ++most;
    }
  }
  (holder != nullptr ? holder->preferred : queue_).push_back(std::move(call));
  preferred_ += holder != nullptr ? 1 : 0;
  dispatch(holder);
}

/// Puts a call back by its age, which is near the front.
void Scheduler::requeue(CallPtr call) {
  if (call->has_ended()) return;
  const auto place = std::ranges::upper_bound(queue_, call->id, {}, &RemoteCall::id);
  queue_.insert(place, std::move(call));
}

void Scheduler::requeue(std::deque<CallPtr>& calls) {
  if (calls.empty()) return;
  preferred_ -= calls.size();
  const auto present = std::ssize(queue_);
  std::ranges::move(std::exchange(calls, {}), std::back_inserter(queue_));
  const auto by_age = [](const CallPtr& a, const CallPtr& b) { return a->id < b->id; };
  if (present != 0) std::ranges::sort(queue_, by_age);
}

/// Sends whatever can be sent. `freed` is a worker that has got room or a preferred call.
void Scheduler::dispatch(Worker* freed) {
  const bool was_held = std::exchange(held_, !suspects_.empty() && !dispatch_suspects());
  if (!held_) {
    if (freed != nullptr) feed(*freed);
    while (Worker* worker = queue_.empty() ? nullptr : workers_.choose(Load::has_room))
      send(*worker, next_for(*worker));
    if (was_held && preferred_ != 0) workers_.for_each([this](Worker& worker) { feed(worker); });
    for (Worker* victim = overloaded_ ? workers_.find(*overloaded_) : nullptr; victim != nullptr;) {
      Worker* thief = workers_.choose(Load::has_thread);
      if (victim->preferred.empty()) overloaded_.reset();
      if (victim->preferred.empty() || thief == nullptr) break;
      send(*thief, next_for(*victim));
    }
  }
  if (!review_) plan_review();
}

void Scheduler::feed(Worker& worker) {
  while (!worker.preferred.empty() && worker.load != Load::full) send(worker, next_for(worker));
}

/// Takes the older of the worker's first preferred call and the queue's first. There must be one.
CallPtr Scheduler::next_for(Worker& worker) {
  const bool own = !worker.preferred.empty() && (queue_.empty() || worker.preferred.front()->id < queue_.front()->id);
  std::deque<CallPtr>& calls = own ? worker.preferred : queue_;
  CallPtr call = std::move(calls.front());
  calls.pop_front();
  preferred_ -= own ? 1 : 0;
  worker.behind = worker.behind && !worker.preferred.empty();
  return call;
}

void Scheduler::send(Worker& worker, const CallPtr& call, bool isolated) {
  if (call->has_ended()) return;
  try {
    port_->start(worker.number, call);
  } catch (const Error& error) {
    return call->fail(error);
  }
  workers_.add_flight(worker, call, port_->now(), isolated);
}

/// Gives each suspect a worker that has no other. Returns false if the queue must wait, so that one becomes free.
bool Scheduler::dispatch_suspects() {
  bool has_place = true;
  for (auto suspect = suspects_.begin(); suspect != suspects_.end() && workers_.live() != 0;) {
    const CallPtr call = suspect->call;
    const bool patient = port_->now() - suspect->since < suspect_patience;
    const bool is_last_worker = workers_.live() == 1;
    if (call->has_ended()) {
      suspect = suspects_.erase(suspect);
    } else if (is_last_worker && call->rare->lost_with.size() > 1) {
      if (patient) {
        ++suspect;
        continue;
      }
      suspect = suspects_.erase(suspect);
      fail_lost(call, *last_loss_, "the pool keeps its last worker from it");
    } else {
      // It may kill the last worker, so the calls that were queued with it go first.
      if (is_last_worker && !queue_.empty() && queue_.front()->id <= suspect->queued_through) return true;
      const bool lost_once = call->rare->lost_with.size() == 1;
      const bool isolated = patient || !lost_once;
      const bool takes_turns = !isolated && workers_.live() == 2 && port_->now() - suspect->since < longest_turns;
      Worker* worker = !takes_turns ? workers_.choose(patient ? Load::idle : Load::has_thread)
                       : has_place  ? without_suspect()
                                    : nullptr;
      if (worker == nullptr && (!takes_turns || workers_.choose(Load::has_thread) == nullptr)) return false;
      if (worker == nullptr) {
        has_place = false;
        ++suspect;
        continue;
      }
      suspect = suspects_.erase(suspect);
      on_probation_ = on_probation_ || (isolated && lost_once && worker->threads > 1);
      send(*worker, call, isolated || worker->threads == 1);
    }
  }
  return true;
}

/// Of two workers each takes one suspect at a time: were one lost again, all its suspects would be kept from the other.
Scheduler::Worker* Scheduler::without_suspect() {
  const auto is_suspect = [](const PoolWorkers::Flight& flight) {
    return flight.call->rare && !flight.call->rare->lost_with.empty();
  };
  Worker* found = nullptr;
  workers_.for_each([&](Worker& worker) {
    if (worker.load != Load::full && std::ranges::none_of(worker.flights, is_suspect)) found = &worker;
  });
  return found;
}

void Scheduler::on_answer(std::uint32_t number, const CallPtr& call, bool declined, Duration ran) {
  Worker* worker = workers_.find(number);
  if (worker == nullptr) return;
  const ScopedFlag busy(busy_);
  const bool is_suspect = call->rare && !call->rare->lost_with.empty();
  workers_.end_flight(*worker, *call, port_->now(), declined ? std::nullopt : std::optional(ran));
  if (declined && is_suspect) suspects_.push_front({call, port_->now()});
  if (declined && !is_suspect) requeue(call);
  dispatch(worker);
}

void Scheduler::on_departure(std::uint32_t number, Departure departure, const Error& error) {
  Worker* known = workers_.find(number);
  if (known == nullptr) return;
  const ScopedFlag busy(busy_);
  Worker worker = workers_.remove(*known);
  last_loss_ = error;
  requeue(worker.preferred);
  for (PoolWorkers::Flight& flight : worker.flights) {
    CallPtr& call = flight.call;
    if (call->has_ended()) continue;
    call->ticket = 0;
    if (departure == Departure::lost) {
      call->extras().lost_with.push_back(worker.task);
      call->rare->lost_alone = worker.flights.size() == 1;
    }
    if (departure != Departure::drained) {
      if (std::cmp_greater(call->attempt, options_.retries)) {
        fail_lost(call, error, fmt::format("retries is {}", options_.retries));
        continue;
      }
      ++call->attempt;
      inbox_.count_retry();
    }
    if (call->rare && !call->rare->lost_with.empty()) {
      suspects_.push_back({std::move(call), port_->now(), last_queued_});
    } else {
      requeue(std::move(call));
    }
  }
}

void Scheduler::fail_lost(const CallPtr& call, const Error& cause, std::string_view why_not_again) {
  const Tensor encoded = as_encoded(call->payload);
  std::string arguments = Decoder(encoded, {}).describe(100);
  arguments = arguments.substr(1, arguments.size() - 2);
  const RemoteCall::Extras& extras = call->extras();
  const std::vector<DeviceName>& lost = extras.lost_with;
  if (lost.size() < 2) {
    return call->fail(Error(Code::unavailable,
                            fmt::format("{}({}) is not run again, since {}: {}", call->procedure, arguments,
                                        why_not_again, cause.message()),
                            cause.task()));
  }
  call->fail(Error(
      extras.lost_alone ? Code::aborted : Code::unavailable,
      fmt::format("{}({}) {} its workers: {} were lost while they had it{}. It is not run again, since {}",
                  call->procedure, arguments, extras.lost_alone ? "seems to kill" : "may be killing", list_names(lost),
                  extras.lost_alone ? ", the last with no other call of the pool" : "", why_not_again),
      lost.back().str()));
}

void Scheduler::on_workers_changed() {
  const ScopedFlag busy(busy_);
  subscribed_ = true;
  workers_.update(port_->workers(tasks_));
  inbox_.set_workers(workers_.live());
  if (workers_.live() != 0 && std::exchange(stranded_since_, std::nullopt)) review_.reset();
  workers_.for_each([this](Worker& worker) {
    if (worker.leaving) requeue(worker.preferred);
  });
  dispatch(nullptr);
}

/// A pool with nothing to wait for sets no alarm.
void Scheduler::plan_review() {
  const bool stranded = workers_.live() == 0 && !(queue_.empty() && suspects_.empty());
  const bool uneven = (workers_.backlog() != 0 || preferred_ != 0) && workers_.choose(Load::has_thread) != nullptr;
  if (stranded ? options_.worker_timeout == Duration::zero() : !uneven && suspects_.empty() && !on_probation_) return;
  if (stranded && !stranded_since_) stranded_since_ = port_->now();
  const Instant due = stranded ? later(*stranded_since_, options_.worker_timeout) : later(port_->now(), review_period);
  // The alarm must not outlive the loop, so it keeps this object for `on_closed` or its own ring to reset it.
  review_ = port_->set_alarm(due, [self = shared_from_this()] { self->review(); });
}

void Scheduler::review() {
  const auto kept = shared_from_this();
  const ScopedFlag busy(busy_);
  review_.reset();
  const Instant now = port_->now();
  if (stranded_since_ && now >= later(*stranded_since_, options_.worker_timeout)) {
    stranded_since_.reset();
    const std::string of = tasks_ != DeviceName() ? fmt::format(" of '{}'", tasks_.str()) : "";
    fail_waiting(Error(Code::unavailable, fmt::format("the pool{} has had no worker for {} (worker_timeout){}", of,
                                                      describe(options_.worker_timeout),
                                                      last_loss_ ? fmt::format("; {}", last_loss_->what()) : "")));
  }
  const bool some_are_free = queue_.empty() && workers_.choose(Load::has_thread) != nullptr;
  std::size_t longest = 0;
  on_probation_ = false;
  workers_.for_each([&](Worker& worker) {
    if (worker.isolated != nullptr && worker.threads > 1 && worker.isolated->rare->lost_with.size() == 1) {
      if (now - worker.flights.back().sent < suspect_patience) {
        on_probation_ = true;
      } else {
        workers_.end_isolation(worker);
      }
    }
    if (std::exchange(worker.behind, !worker.preferred.empty()) && worker.preferred.size() > longest) {
      longest = worker.preferred.size();
      overloaded_ = worker.number;
    }
    for (std::size_t i = worker.threads; some_are_free && i < worker.flights.size(); ++i) {
      PoolWorkers::Flight& flight = worker.flights[i];
      const Duration expected = review_period + (2 * std::min<Duration>(worker.latency, 1s));
      if (now - flight.sent >= expected && !std::exchange(flight.recalled, true)) port_->recall(*flight.call);
    }
  });
  dispatch(nullptr);
}

void Scheduler::fail_waiting(const Error& error) {
  workers_.for_each([this](Worker& worker) { requeue(worker.preferred); });
  for (const Suspect& suspect : std::exchange(suspects_, {})) suspect.call->fail(error);
  for (const CallPtr& call : std::exchange(queue_, {})) call->fail(error);
}

void Scheduler::on_closed(const Error& reason) {
  const ScopedFlag busy(busy_);
  inbox_.close(reason);
  inbox_.set_workers(0);
  for (const CallPtr& call : inbox_.take()) call->fail(reason);
  fail_waiting(reason);
  std::vector<Worker*> all;
  workers_.for_each([&](Worker& worker) { all.push_back(&worker); });
  for (Worker* worker : all) {
    const Worker removed = workers_.remove(*worker);
    for (const PoolWorkers::Flight& flight : removed.flights) flight.call->fail(reason);
  }
  review_.reset();
}

}  // namespace coterie::detail
