#include "membership/membership.hpp"

#include <map>
#include <set>

namespace coterie::detail {

Error link_failure(const DeviceName& here, const DeviceName& there, const std::string& reason) {
  return {Code::unavailable, "its link to " + here.str() + " failed: " + reason, there.str()};
}

void Membership::start(LinkTable::Setup setup, Listener& listener) {
  listener_ = &listener;
  LinkTable::Policy& policy = *this;
  links_ = std::make_shared<LinkTable>(std::move(setup), policy, listener);
}

Links Membership::close(const Error& reason) {
  closed_ = reason;
  events_.fail(reason);
  changed_.close(reason);
  return links_->release_all(reason);
}

void Membership::check_open() const {
  if (closed_) throw Error(*closed_);
}

Error Membership::explain_broken_link(MemberId member, const std::string& reason) const {
  if (closed_) return *closed_;
  if (const FailurePtr failure = failure_of(member)) return failure->error;
  const View::Member* other = view_->find(member);
  return link_failure(own_task_, other != nullptr ? other->task : DeviceName(), reason);
}

Async<Event> Membership::next_event() {
  check_open();
  for (const View::Member& member : view_->members) watch(member.id);
  const Future<Event> event;
  events_.pop(event.promise());
  return event.get();
}

void Membership::announce_draining(MemberId member) {
  const View::Member* known = view_->find(member);
  if (known != nullptr && !known->lost && draining_.insert(member).second) events_.push({Event::draining, known->task});
}

void Membership::publish(ViewPtr view) {
  const ViewPtr before = std::exchange(view_, std::move(view));
  if (listener_ == nullptr || closed_) return;
  std::vector<MemberId> gone;
  for (const View::Member& was : before->members) {
    const View::Member* now = view_->find(was.id);
    if (!was.lost && (now == nullptr || now->lost)) gone.push_back(was.id);
  }
  for (const MemberId member : gone) draining_.erase(member);
  emit_events(*before);
  changed_.notify();
  listener_->on_view(gone);
}

void Membership::emit_events(const View& before) {
  std::map<DeviceName, const View::Member*> joiners;
  for (const View::Member& member : view_->members) {
    const View::Member* was = before.find(member.id);
    if (was == nullptr) joiners.emplace(member.task, &member);
    if (was != nullptr && !was->lost && member.lost) events_.push({Event::lost, member.task, member.lost});
  }
  std::set<DeviceName> replaced;
  for (const View::Member& was : before.members) {
    if (view_->find(was.id) != nullptr) continue;
    if (joiners.contains(was.task)) {
      replaced.insert(was.task);
    } else {
      events_.push({Event::removed, was.task});
    }
  }
  for (const auto& [task, member] : joiners) {
    if (announces_joiners()) events_.push({replaced.contains(task) ? Event::replaced : Event::added, task});
    if (member->lost) events_.push({Event::lost, task, member->lost});
  }
}

}  // namespace coterie::detail
