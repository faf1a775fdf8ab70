#include "store/store_host.hpp"

#include <coterie/base/scope.hpp>
#include "base/on_exit.hpp"
#include "base/refuse.hpp"
#include "base/text.hpp"

namespace coterie::detail {

StoreHost::StoreHost(Setup setup)
    : setup_(std::move(setup)), keys_(setup_.most_bytes), barriers_(*setup_.membership, setup_.in_context) {}

Async<StoreCall::Reply> StoreHost::call_holder(std::shared_ptr<StoreHost> self, StoreCall call) {
  Membership& membership = *self->setup_.membership;
  const Contact holder{self->setup_.holder};
  try {
    const MemberId member = co_await membership.reach(holder, membership.self(), false);
    if (call.ephemeral) membership.watch(member);  // an idle link that is closed would hide this task's loss
    co_return co_await membership.call(member, std::move(call));
  } catch (const Error& error) {
    if (error.code() != Code::unavailable || error.task() != holder.task.str()) throw;
    throw Error(error.code(), "it holds the store: " + error.message(), error.task());
  }
}

Async<StoreCall::Reply> StoreHost::ask(std::shared_ptr<StoreHost> self, StoreCall call) {
  constexpr std::size_t most_open_calls = 32'768;  // half of what a link allows
  KeyTable::check(call);
  self->setup_.membership->check_open();
  if (self->open_calls_ == most_open_calls)
    refuse<Code::resource_exhausted>("this task has {} calls of the store under way, which is the limit",
                                     most_open_calls);
  ++self->open_calls_;
  const OnExit ended([&] { --self->open_calls_; });

  const bool is_barrier = call.action == StoreCall::Action::barrier;
  if (!is_barrier && call.action != StoreCall::Action::get) co_return co_await call_holder(self, std::move(call));

  const std::string what = (is_barrier ? "barrier " : "key ") + quote(call.key);
  const auto listed = self->setup_.list_wait("the store, for " + what);
  if (is_barrier) co_return co_await wait_at_barrier(self, std::move(call));
  try {
    co_return co_await call_holder(self, std::move(call));
  } catch (const std::exception&) {
    if (to_error(std::current_exception()).code() != Code::cancelled) throw;
  }
  throw cancelled_while(what + " had not been set", {}, {});
}

Async<> StoreHost::arrive(std::shared_ptr<StoreHost> self, StoreCall call, Promise<> passed) {
  const Result<StoreCall::Reply> reply = co_await attempt(call_holder(std::move(self), std::move(call)));
  reply ? passed.set() : passed.fail(reply.error());
}

/// Only the holder can say whether a task that gives up was in time, since the others may have passed already.
Async<StoreCall::Reply> StoreHost::wait_at_barrier(std::shared_ptr<StoreHost> self, StoreCall call) {
  call.number = ++self->barrier_waits_;
  StoreCall leave{.action = StoreCall::Action::leave, .key = call.key, .number = call.number};
  const auto state = std::make_shared<std::string>(fmt::format("barrier {} had not opened", quote(call.key)));
  const Future<> passed;
  Scope arrival(co_await asio::this_coro::executor);
  arrival.spawn(arrive(self, std::move(call), passed.promise()));
  // Cancellation runs this function, and leaves the future to the holder's answer.
  Scope leaving(co_await asio::this_coro::executor);
  bool is_leaving = false;
  std::function<void()> on_cancel = [&, promise = passed.promise()] {
    if (!std::exchange(is_leaving, true)) leaving.spawn(leave_barrier(self, leave, state, promise));
  };
  co_await asio::this_coro::throw_if_cancelled(false);
  try {
    co_await passed.get(std::move(on_cancel));
    co_return StoreCall::Reply();
  } catch (const Error& error) {
    if (error.code() != Code::cancelled) throw;
  }
  co_await shielded(leaving.join());
  throw cancelled_while(*state, {}, {});
}

Async<> StoreHost::leave_barrier(std::shared_ptr<StoreHost> self, StoreCall leave, std::shared_ptr<std::string> state,
                                 Promise<> passed) {
  constexpr Duration patience{0.5};
  const std::string name = quote(leave.key);
  const Result<StoreCall::Reply> reply = co_await attempt(within(patience, call_holder(self, std::move(leave))));
  if (!reply) *state += fmt::format(", and {}, which holds the store, does not answer", self->setup_.holder.str());
  if (reply && !reply->names.empty()) {
    const std::vector<DeviceName> missing(reply->names.begin(), reply->names.end());
    *state = fmt::format("barrier {} was waiting for {}", name, list_names(missing));
  } else if (reply) {
    co_await sleep(patience);  // it was too late to leave, and the answer to the arrival is on its way
  }
  passed.fail(Error(Code::cancelled, "the wait was cancelled"));
}

Async<Reply> StoreHost::serve(MemberId from, StoreCall call) {
  using enum StoreCall::Action;
  Membership& membership = *setup_.membership;
  try {
    membership.check_open();
    if (membership.own_task() != setup_.holder)
      refuse<Code::failed_precondition>("it does not hold the store, and takes {} for the leader", setup_.holder.str());
    KeyTable::check(call);
    if (call.action == barrier) return answer_barrier(barriers_.arrive(from, call));
    if (call.action == leave)
      return answer(shared_from_this(), from, StoreCall::Reply{.names = barriers_.leave(from, call)});
    if (call.action == get || call.action == try_get) {
      KeyTable::Value value = keys_.find(call.key);
      if (!value && call.action == try_get) return answer(shared_from_this(), from, StoreCall::Reply());
      return answer_get(shared_from_this(), from, std::move(call.key), std::move(value));
    }
    if (call.ephemeral) membership.watch(from);
    return answer(shared_from_this(), from, keys_.apply(from, std::move(call)));
  } catch (const Error& error) {
    return answer(shared_from_this(), from, error);
  }
}

/// A link is dropped if too many bytes of answers are queued on it, so large ones wait until the peer has read some.
Async<> StoreHost::await_room(MemberId member) const {
  for (;;) {
    const std::shared_ptr<Link> link = setup_.membership->links().link_to(member);
    if (!link || link->unread_answer_bytes() < KeyTable::longest_value) co_return;
    co_await link->sent();
  }
}

Async<Reply> StoreHost::answer(std::shared_ptr<StoreHost> self, MemberId to, Result<StoreCall::Reply> reply) {
  if (!reply->names.empty()) co_await self->await_room(to);
  co_return std::move(reply).value();
}

Async<Reply> StoreHost::answer_get(std::shared_ptr<StoreHost> self, MemberId to, std::string key,
                                   KeyTable::Value value) {
  if (!value) value = co_await self->keys_.await(std::move(key));
  co_await self->await_room(to);
  co_return StoreCall::Reply{.found = true, .value = *value};
}

Async<Reply> StoreHost::answer_barrier(Future<> passed) {
  co_await passed.get();
  co_return StoreCall::Reply();
}

void StoreHost::on_gone(MemberId member) {
  keys_.on_gone(member);
  barriers_.on_gone(member);
}

void StoreHost::close(const Error& reason) {
  keys_.close(reason);
  barriers_.close(reason);
}

}  // namespace coterie::detail
