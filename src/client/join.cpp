#include "client/join.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

Async<> renew_for_ever(std::shared_ptr<Link> link, Duration keep_alive) {
  constexpr int renewals = 5;
  for (Ticker ticker(std::max<Duration>(keep_alive / renewals, 1ms));;) {
    co_await ticker.tick();
    // Not awaited: a late answer must not delay the next renewal. Pings cover for a link that is backed up.
    if (!link->has_unsent()) link->tell(KeepAlive{});
  }
}

Async<> stop_with(std::shared_ptr<Link> link) {
  co_await link->ended();
  throw Error(Code::unavailable, "the link has ended");
}

Async<> renew(std::shared_ptr<Link> link, Duration keep_alive) {
  co_await attempt(all(renew_for_ever(link, keep_alive), stop_with(link)));
}

Async<> try_once(std::shared_ptr<Candidate> candidate, std::shared_ptr<const JoinOptions> join_options,
                 std::uint32_t number) {
  LinkHold hold = co_await Link::dial(candidate->place.address, join_options->links);
  const CreateContext request{join_options->settings, candidate->place.id, number, join_options->view};
  candidate->reply = co_await hold.link()->call(request);
  if (candidate->reply.devices == 0) throw Error(Code::failed_precondition, "the worker has no device");
  candidate->hold = std::move(hold);
}

Async<> keep_trying(std::shared_ptr<Candidate> candidate, std::shared_ptr<const JoinOptions> join_options,
                    Scope* leases) {
  const Clock& clock = Loop::of(co_await asio::this_coro::executor)->clock();
  const Instant deadline =
      later(clock.now(), candidate->optional ? std::min<Duration>(join_options->timeout, 1s) : join_options->timeout);
  const std::string task = candidate->place.task.str();
  Instant next_log = clock.now();
  Duration pause = 2ms;
  Duration attempt_timeout = 2s;
  for (std::uint32_t number = 1;; ++number) {
    // An attempt that gets no answer is dropped, and the next one has twice the `attempt_timeout`.
    const Duration limit = std::min<Duration>(attempt_timeout, deadline - clock.now());
    const Result<> tried = co_await attempt(within(limit, try_once(candidate, join_options, number)));
    if (tried) break;

    const Error& error = tried.error();
    const bool silent = error.code() == Code::deadline_exceeded;
    if (silent && limit == attempt_timeout) attempt_timeout *= 2;
    if (!silent) candidate->error = error;
    if (candidate->optional) co_return;
    const std::string cause = fmt::format("at {}: {}", candidate->place.address, candidate->error.message());
    if (!is_retryable(error.code())) throw Error(error.code(), cause, task);
    if (clock.now() >= next_log) {
      log(join_options->log, LogLevel::info, fmt::format("waiting for {} {}", task, cause));
      next_log = later(clock.now(), 5s);
    }
    co_await sleep(std::min<Duration>(pause, deadline - clock.now()));
    if (clock.now() >= deadline) co_return;
    pause = std::min<Duration>(2 * pause, 100ms);
  }
  if (join_options->settings.keep_alive > Duration::zero())
    leases->spawn(renew(candidate->hold.link(), join_options->settings.keep_alive));
}

Async<> close_context_on(std::shared_ptr<Link> link) {
  // The worker's answer, or its goodbye, comes once it has freed everything.
  const Result<Done> closed = co_await attempt(within(1s, link->call(CloseContext{})));
  const Error reason(Code::aborted, "the context was closed");
  if (!closed) co_return link->cut(reason);
  link->close(reason);
  co_await link->ended();
}

}  // namespace

Async<> join_candidates(std::shared_ptr<std::vector<Candidate>> candidates, JoinOptions join_options, Scope& leases) {
  const auto shared = std::make_shared<const JoinOptions>(std::move(join_options));
  std::vector<Async<>> tries;
  for (Candidate& candidate : *candidates) tries.push_back(keep_trying({candidates, &candidate}, shared, &leases));
  return all(std::move(tries));
}

Async<> close_contexts(std::vector<std::shared_ptr<Link>> links) {
  std::vector<Async<>> closings;
  closings.reserve(links.size());
  for (std::shared_ptr<Link>& link : links) closings.push_back(close_context_on(std::move(link)));
  return all(std::move(closings));
}

}  // namespace coterie::detail
