// The part of `SessionCore` that sees accepted values to their receivers' hosts, and names those that it cannot.

#include <algorithm>

#include <fmt/format.h>

#include "session/session_core.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

/// Bytes in the kernel's queue are lost if the peer writes to the closed socket. An answer shows that they have
/// arrived, and so does the kernel if the peer is busy.
Async<> await_delivery(std::shared_ptr<Link> link, Future<Reply> answer) {
  for (Duration pause = 1ms; !answer.ready() && !link->stream().delivered();
       pause = std::min<Duration>(2 * pause, 50ms))
    co_await sleep(pause);
}

}  // namespace

Async<> SessionCore::await_sent(std::shared_ptr<SessionCore> self, bool only_values) {
  while (!self->ended_) {
    if (const std::shared_ptr<Link> link = self->links().find_unsent()) {
      co_await link->sent();
    } else if (self->channels_->has_unsent() || self->links().has_waiting(only_values)) {
      co_await self->turned_.wait();
    } else {
      break;
    }
  }
  std::vector<Async<>> deliveries;
  for (const std::shared_ptr<Link>& link : self->links().undelivered())
    deliveries.push_back(await_delivery(link, link->tell(Ping{})));
  for (Async<>& delivery : deliveries) co_await std::move(delivery);
}

Async<bool> SessionCore::flush(std::shared_ptr<SessionCore> self, Duration limit, bool only_values) {
  self->turn();
  // `within` starts its body from the loop, behind the serving coroutines that have been woken and will now answer.
  const Result<> sent = co_await attempt(within(limit, await_sent(self, only_values)));
  co_return static_cast<bool>(sent);
}

/// A client that is still connecting takes no calls yet, so the notice is repeated until it has been taken.
Async<> SessionCore::tell_of_drain(std::shared_ptr<Link> link) {
  while (link && link->open()) {
    const Result<Done> taken = co_await attempt(link->call(Drain{}));
    if (taken) break;
    co_await sleep(50ms);
  }
}

Async<> SessionCore::drain(std::shared_ptr<SessionCore> self) {
  if (self->ended_) co_return;
  const bool in_context = self->executor_host_ != nullptr;
  if (!std::exchange(self->draining_, true)) {
    for (const View::Member& member : self->membership().view()->members) {
      const auto link = in_context && member.id != client_member ? nullptr : self->links().link_to(member.id);
      if (!link) continue;
      link->tell(Drain{});  // at once, so that it comes before the calls that are declined
      if (in_context) self->background_.spawn(tell_of_drain(link));
    }
  }
  if (!in_context) co_return;
  self->executor_host_->begin_drain();
  self->turn();
  while (!self->ended_ && !self->executor_host_->is_drained()) co_await self->turned_.wait();
  co_await await_sent(self, false);
  if (const auto client = self->links().link_to(client_member)) client->tell(Drain{.finished = true});
}

void SessionCore::wind_down(const Error& reason) {
  channels_->stop_receiving(reason);
  engines_.leave_all(make_failure(Error(Code::unavailable, "the task has stopped", membership().own_task().str())));
}

std::vector<Error> SessionCore::unsent(const std::string& why) const {
  std::vector<Error> errors;
  for (const View::Member& member : membership().view()->members) {
    const std::string channels = channels_->unacknowledged(member.id);
    if (member.id == self_ || member.lost || (!links().has_unsent(member.id) && !channels_->holds_for(member.id)))
      continue;
    errors.emplace_back(
        Code::deadline_exceeded,
        fmt::format("it has not taken what was sent to it{}{} {}", channels.empty() ? "" : " on ", channels, why),
        member.task.str());
  }
  return errors;
}

void SessionCore::note_unacknowledged(MemberId member, const FailurePtr& failure) {
  constexpr std::size_t most = 64;
  const std::string channels = channels_->unacknowledged(member);
  if (channels.empty() || lost_values_.size() == most) return;
  lost_values_.emplace_back(
      Code::unavailable,
      fmt::format("it may not have received the values sent on {}: {}", channels, failure->error.message()),
      failure->error.task());
}

}  // namespace coterie::detail
