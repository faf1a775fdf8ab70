#include "membership/address_exchange.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {

std::vector<Contact> AddressExchange::contacts() const {
  std::vector<Contact> known;
  known.reserve(tasks_.size());
  for (const DeviceName& task : tasks_) known.push_back(*mesh_->contact_of(mesh_->member_of(task)));
  return known;
}

std::vector<DeviceName> AddressExchange::awaited() const {
  if (mesh_->member_of(tasks_.front()) != mesh_->self()) return {tasks_.front()};
  std::vector<DeviceName> missing;
  for (const DeviceName& task : tasks_) {
    if (!registered_.contains(task)) missing.push_back(task);
  }
  return missing;
}

Async<> AddressExchange::ask(std::shared_ptr<AddressExchange> self) {
  const MemberId first = co_await Mesh::reach(self->mesh_, self->tasks_.front(), false);
  RegisterAddress request{.known = self->contacts()};
  const RegisterAddress::Reply reply = co_await self->mesh_->call(first, std::move(request));
  for (const Contact& contact : reply.contacts) self->mesh_->learn(contact, first);
  self->enrolled_with_ = first;
}

Async<> AddressExchange::enrol(std::shared_ptr<AddressExchange> self) {
  // Task 0 keeps the time for everyone, and so can say who is missing.
  if (self->mesh_->member_of(self->tasks_.front()) != self->mesh_->self()) co_return co_await ask(self);
  const Result<> enrolled = co_await attempt(within(self->timeout_, ask(self)));
  if (enrolled) co_return;
  if (enrolled.error().code() != Code::deadline_exceeded) throw Error(enrolled.error());
  const std::vector<DeviceName> missing = self->awaited();
  if (missing.empty()) co_return;
  const Error error(
      Code::unavailable,
      fmt::format("{} did not register within {} (connect_timeout)", list_names(missing), describe(self->timeout_)),
      missing.front().str());
  for (const Promise<Reply>& answer : std::exchange(self->waiting_, {})) answer.fail(error);
  throw Error(error);
}

Async<> AddressExchange::renew(std::shared_ptr<AddressExchange> self) {
  for (;;) {
    co_await sleep(Duration(0.25));
    if (self->mesh_->failure_of(self->enrolled_with_)) co_await attempt(ask(self));
  }
}

void AddressExchange::on_call(MemberId from, const RegisterAddress& request, Promise<Reply> answer) {
  if (mesh_->member_of(tasks_.front()) != mesh_->self()) {
    throw Error(Code::failed_precondition, "tasks register with " + tasks_.front().str());
  }
  if (!std::ranges::equal(request.known, tasks_, {}, &Contact::task)) {
    throw Error(Code::invalid_argument,
                fmt::format("cluster_size is {} on {}, but {} on {}", tasks_.size(), tasks_.front().str(),
                            request.known.size(), mesh_->contact_of(from)->task.str()));
  }
  for (const Contact& contact : request.known) {
    // This task's own call also lists those that have only greeted it, and may yet be refused.
    if (contact.address.empty() || (from == mesh_->self() && contact.task != tasks_.front())) continue;
    if (contact.task != tasks_.front()) mesh_->learn(contact, from);
    registered_.insert(contact.task);
  }
  waiting_.push_back(std::move(answer));
  if (registered_.size() < tasks_.size()) return;
  const RegisterAddress::Reply reply{contacts()};
  for (const Promise<Reply>& waiter : std::exchange(waiting_, {})) waiter.set(reply);
}

}  // namespace coterie::detail
