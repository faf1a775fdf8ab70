#include <coterie/session/session.hpp>

#include <algorithm>

#include <fmt/format.h>

#include "session/peer_session.hpp"

namespace coterie {
namespace {

using detail::PeerSession;
using detail::SessionState;

const SessionState& checked_session(const std::shared_ptr<SessionState>& state) {
  if (!state) throw Error(Code::failed_precondition, "the session is empty: get one from Server::session");
  return *state;
}

/// Awaits, on the session's strand, what `make` makes of it.
template <class T>
Async<T> visit_session(std::shared_ptr<SessionState> state,
                       std::function<Async<T>(std::shared_ptr<PeerSession>)> make) {
  std::function<Async<T>()> visit = [weak = checked_session(state).session, make = std::move(make)] {
    if (auto session = weak.lock()) return make(std::move(session));
    throw Error(Code::aborted, "the server was stopped");
  };
  co_return co_await state->strand->run(std::move(visit));
}

Async<> get_step_ids(std::shared_ptr<SessionState> state, std::vector<std::uint64_t> keys, bool draw) {
  return visit_session<void>(std::move(state), [keys = std::move(keys), draw](std::shared_ptr<PeerSession> session) {
    return PeerSession::get_step_ids(std::move(session), keys, draw);
  });
}

Async<Group> form_group(std::shared_ptr<SessionState> state, detail::GroupRequest request, Duration timeout) {
  const SessionState& session = checked_session(state);
  request.founders = detail::choose_founders(request.name, request.founders, session.tasks,
                                             session.tasks[static_cast<std::size_t>(session.rank)]);
  std::function<Async<std::shared_ptr<detail::GroupShared>>(std::shared_ptr<PeerSession>)> form =
      [request = std::move(request), timeout](std::shared_ptr<PeerSession> on) {
        return detail::SessionCore::form_group(on->core(), request, timeout);
      };
  std::shared_ptr<detail::GroupShared> shared = co_await visit_session(std::move(state), std::move(form));
  co_return Group(std::make_shared<detail::GroupState>(detail::GroupState{std::move(shared)}));
}

Async<> switch_tracing(std::shared_ptr<SessionState> state, std::optional<TracingOptions> options) {
  return visit_session<void>(std::move(state), [options](std::shared_ptr<PeerSession> session) {
    return detail::TraceCollector::switch_all(session->core()->tracer(), options);
  });
}

}  // namespace

int Session::rank() const { return checked_session(state_).rank; }

int Session::size() const { return static_cast<int>(checked_session(state_).tasks.size()); }

DeviceName Session::task(int rank) const {
  if (rank >= 0 && rank < size()) return state_->tasks[static_cast<std::size_t>(rank)];
  throw Error(Code::out_of_range, fmt::format("there is no rank {} among {} tasks", rank, size()));
}

int Session::rank_of(const DeviceName& task) const {
  const std::vector<DeviceName> matches = detail::matching_tasks(checked_session(state_).tasks, task);
  if (matches.size() == 1)
    return static_cast<int>(std::ranges::find(state_->tasks, matches.front()) - state_->tasks.begin());
  throw Error(Code::invalid_argument,
              fmt::format("'{}' is ambiguous: it matches {}", task.str(), detail::list_names(matches)));
}

std::vector<DeviceName> Session::tasks(std::string_view job) const {
  std::vector<DeviceName> tasks = checked_session(state_).tasks;
  std::erase_if(tasks, [&](const DeviceName& task) { return !job.empty() && task.job() != job; });
  return tasks;
}

DeviceName Session::leader() const { return checked_session(state_).leader; }

ClusterSpec Session::cluster() const { return checked_session(state_).cluster; }

Rendezvous Session::rendezvous() const { return {checked_session(state_).channels, 0, 0}; }

Rendezvous Session::rendezvous(StepId step) const {
  return {checked_session(state_).channels, detail::to_internal_step(step), 0};
}

Store Session::store() const { return Store({state_, checked_session(state_).store.get()}); }

void Session::end_step(StepId step) const {
  const SessionState& state = checked_session(state_);
  // The step's channels end before this call returns. The rest follows on the strand.
  state.steps->mark_ended(detail::to_internal_step(step));
  state.channels->end_step(detail::to_internal_step(step));
  state.strand->post([weak = state.session, step] {
    if (const auto session = weak.lock()) session->core()->end_step(detail::to_internal_step(step));
  });
}

StepSequence Session::step_sequence(std::uint64_t key) const {
  checked_session(state_);
  StepSequence sequence;
  sequence.state_ = state_;
  sequence.key_ = key;
  return sequence;
}

Async<> Session::refresh(std::vector<std::uint64_t> keys) const { return get_step_ids(state_, std::move(keys), true); }

Async<> Session::catch_up(std::vector<std::uint64_t> keys) const {
  return get_step_ids(state_, std::move(keys), false);
}

Async<Group> Session::group(std::string name, std::vector<DeviceName> members) const {
  return group(std::move(name), std::move(members), {});
}

Async<Group> Session::group(std::string name, std::vector<DeviceName> members, GroupOptions options) const {
  return form_group(state_, {std::move(name), std::move(members), true, 1, {}, options.order == ReduceOrder::tree}, {});
}

Async<Group> Session::regroup(std::string name, RegroupOptions options) const {
  return form_group(state_, {std::move(name), {}, false, static_cast<std::uint32_t>(std::max(options.min_size, 1))},
                    options.timeout);
}

Async<Event> Session::next_event() const {
  return visit_session<Event>(
      state_, [](std::shared_ptr<PeerSession> session) { return session->core()->membership().next_event(); });
}

Async<> Session::start_tracing(TracingOptions options) const { return switch_tracing(state_, options); }

Async<> Session::stop_tracing() const { return switch_tracing(state_, std::nullopt); }

Async<Timeline> Session::collect_trace(std::optional<StepId> step) const {
  return visit_session<Timeline>(state_, [step](std::shared_ptr<PeerSession> session) {
    return detail::TraceCollector::collect(session->core()->tracer(),
                                           step ? std::optional(detail::to_internal_step(*step)) : std::nullopt);
  });
}

Store Call::store() const {
  if (!device_context_.store) throw Error(Code::failed_precondition, "only an op of a context has a store");
  return Store(device_context_.store);
}

Async<> StepSequence::refresh() const { return get_step_ids(state_, {key_}, true); }

Async<> StepSequence::catch_up() const { return get_step_ids(state_, {key_}, false); }

StepId StepSequence::next() const { return checked_session(state_).step_ids->get(key_); }

void StepSequence::retire(StepId step) const {
  checked_session(state_).step_ids->retire(key_, step);
  if (step < detail::step_id_count) Session(state_).end_step(step);
}

}  // namespace coterie
