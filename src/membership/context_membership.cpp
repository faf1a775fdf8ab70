#include "membership/context_membership.hpp"

#include <algorithm>

namespace coterie::detail {
namespace {

const DeviceName& task_in(const View& view, MemberId self) {
  if (const View::Member* member = view.find(self)) return member->task;
  throw Error(Code::invalid_argument, "the task has no place in the cluster that it was sent");
}

}  // namespace

ContextMembership::ContextMembership(const ContextSettings& settings, MemberId self, ViewPtr view,
                                     OnClientLinkBroken on_broken)
    : Membership(self, task_in(*view, self)), context_(settings.context), on_client_link_broken_(std::move(on_broken)) {
  apply(std::move(view));
}

void ContextMembership::apply(ViewPtr view) {
  if (closed()) return;
  task_in(*view, self());
  if (const View::Member* client = view->find(client_member);
      client == nullptr || (client->lost && self() != client_member))
    throw Error(Code::invalid_argument, "the view has no client");
  const ViewPtr before = this->view();
  if (view->updates < before->updates) throw Error(Code::invalid_argument, "the view is older than the present one");
  if (view->next_member < before->next_member) {
    // A member that has left stays gone, such as a candidate in the view that this task was created with.
    view = std::make_shared<const View>(View{before->next_member, view->members, view->updates});
  }
  for (const View::Member& member : view->members) {
    if (member.lost && !failures_.contains(member.id))
      failures_.emplace(member.id, make_failure(*member.lost, origin_of(member.id)));
  }
  for (const View::Member& member : before->members) {
    const View::Member* now = view->find(member.id);
    if (now == nullptr) remember_departure(member, *view);
    if (now != nullptr && !now->lost) continue;
    worker_links_.erase(member.id);
    const FailurePtr failure = failure_of(member.id);
    const Error reason = failure ? failure->error : Error(Code::unavailable, "the task has left the cluster");
    if (const auto link = links().release(member.id, reason)) link->cut(reason);
  }
  publish(view);
  if (before->members.empty()) return;
  for (const View::Member& member : view->members) links().dial_if_needed(member.id);
}

void ContextMembership::remember_departure(const View::Member& member, const View& now) {
  const bool replaced = std::ranges::count(now.members, member.task, &View::Member::task) != 0;
  const Error error = replaced
                          ? Error(Code::aborted, "the task was replaced, and what it held is gone", member.task.str())
                          : Error(Code::unavailable, "the task was removed from the cluster", member.task.str());
  failures_.insert_or_assign(member.id, make_failure(error, origin_of(member.id)));

  constexpr std::size_t remembered = 256;
  if (failures_.size() <= remembered + now.members.size()) return;
  failures_.erase(std::ranges::find_if(failures_, [&](const auto& entry) { return !now.find(entry.first); }));
}

FailurePtr ContextMembership::failure_of(MemberId member) const {
  if (const auto found = failures_.find(member); found != failures_.end()) return found->second;
  if (member >= view()->next_member || view()->find(member) != nullptr) return nullptr;
  return make_failure(Error(Code::unavailable, "the task that held the tensor left the cluster long ago"),
                      origin_of(member));
}

std::optional<Contact> ContextMembership::contact_of(MemberId member) const {
  const View::Member* known = view()->find(member);
  if (known == nullptr) return std::nullopt;
  return Contact{known->task, {}, std::uint64_t{member} + 1};
}

Async<MemberId> ContextMembership::reach(Contact contact, MemberId /*told_by*/, bool /*rejoin*/) {
  const auto kept = shared_from_this();
  check_open();
  const auto found = std::ranges::find(view()->members, contact.task, &View::Member::task);
  if (found == view()->members.end())
    throw Error(Code::unavailable, "the task was removed from the cluster", contact.task.str());
  const MemberId member = contact.incarnation != 0 ? member_for(contact, self(), *view()) : found->id;
  if (const FailurePtr failure = failure_of(member)) throw Error(failure->error);
  if (member != self() && !links().link_to(member)) co_await links().await_link(member);
  co_return member;
}

ContextMembership::WorkerLink ContextMembership::state_of(MemberId member) const {
  const auto found = worker_links_.find(member);
  return found != worker_links_.end() ? found->second : WorkerLink();
}

bool ContextMembership::accepts_messages(MemberId member) const {
  // Nobody dials the client, which makes its links when it creates the context.
  return member != client_member && self() != client_member && !failure_of(member) && !state_of(member).awaits_reset;
}

std::optional<LinkTable::Target> ContextMembership::target_of(MemberId member) const {
  const View::Member* known = view()->find(member);
  if (known == nullptr || !accepts_messages(member)) return std::nullopt;
  const Duration limit = links().handshake_limit();
  return LinkTable::Target{.address = known->address,
                           .delay = state_of(member).backoff,
                           .timeout = limit,
                           .timeout_name = "peer_timeout",
                           .connect_limit = limit};
}

Async<> ContextMembership::open(LinkTable::Dial dial, std::shared_ptr<Link> link) {
  links().propose(dial, link);
  const Attach request{context_, self(), dial.member(), state_of(dial.member()).generation};
  const Attach::Reply reply = co_await link->call(request);
  if (dial.given_up()) co_return;
  if (reply.accepted && !link->open()) throw Error(*link->error());
  if (reply.accepted) {
    links().establish(dial);
  } else {
    links().propose(dial, nullptr);
  }
}

bool ContextMembership::attach(const Attach& request, std::shared_ptr<Link> link) {
  const MemberId caller = request.from;
  if (caller == client_member || caller == self() || closed() || failure_of(caller)) {
    throw Error(Code::unavailable, "the caller is no longer a member of the cluster");
  }
  const WorkerLink state = state_of(caller);
  const bool behind = view()->find(caller) == nullptr || state.awaits_reset || state.generation != request.generation;
  if (behind || links().link_to(caller) || links().loses_crossed_dial(caller, caller < self())) return false;
  links().adopt(caller, std::move(link));
  return true;
}

void ContextMembership::on_broken(MemberId member, const Error& cause, bool was_linked) {
  const auto kept = shared_from_this();  // the callback may end the session
  links().drop(member, explain_broken_link(member, cause.message()));
  if (self() == client_member || member == client_member) return on_client_link_broken_(member, cause);

  WorkerLink& state = worker_links_[member];
  state.awaits_reset = true;
  if (!was_linked) state.backoff = std::clamp(2 * state.backoff, Duration(0.02), Duration(1.0));
  // Only the client can tell a lost worker from a broken link, and put both ends back in step.
  if (const auto client = links().link_to(client_member))
    client->tell(ResetLink{member, state.generation, cause.message()});
}

void ContextMembership::reset(MemberId member, std::uint64_t generation) {
  links().drop(member, explain_broken_link(member, "it was reset"));
  WorkerLink& state = worker_links_[member];
  state.generation = generation;
  state.awaits_reset = false;
}

LinkTable::Heartbeat ContextMembership::heartbeat_for(MemberId member) const {
  // A client is judged by its lease. It is pinged only while it is heard, so that it also notices a link that has
  // failed in one direction.
  return member == client_member ? LinkTable::Heartbeat::echo : LinkTable::Heartbeat::ping_and_judge;
}

}  // namespace coterie::detail
