#pragma once

#include <coterie/base/log.hpp>

#include <memory>
#include <string>
#include <vector>

#include "link/link.hpp"

namespace coterie::detail {

/// A task on which the client is trying to create its context.
struct Candidate {
  View::Member place{};
  /// It gets one short attempt, whose failure does not fail the update.
  bool optional = false;

  LinkHold hold{};
  CreateContext::Reply reply{};
  /// The latest reason why the task has not joined.
  Error error{Code::unavailable, "it did not answer"};

  bool joined() const noexcept { return hold.link() && hold.link()->open(); }
};

struct JoinOptions {
  ContextSettings settings;
  ViewPtr view;
  LinkOptions links;
  Duration timeout;
  LogSink log;
};

/// Creates the context on all candidates at once, trying again and again until the timeout. It throws only for a
/// refusal that retrying cannot fix, such as a wrong secret. `leases` gets a coroutine that renews each lease.
Async<> join_candidates(std::shared_ptr<std::vector<Candidate>> candidates, JoinOptions join_options, Scope& leases);

/// Closes the context at the other end of each link, and the link, within a second and a half.
Async<> close_contexts(std::vector<std::shared_ptr<Link>> links);

/// Dials `address`, makes one call, and closes the link.
template <class Answer, class Call>
Async<Answer> call_once(std::string address, LinkOptions options, Call request) {
  const LinkHold hold = co_await Link::dial(std::move(address), std::move(options));
  Result<Answer> answer = co_await attempt(hold.link()->call(request));
  hold.link()->close(Error(Code::cancelled, "the question has been answered"));
  co_return std::move(answer).value();
}

}  // namespace coterie::detail
