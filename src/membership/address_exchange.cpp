#include "membership/address_exchange.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {

std::vector<Contact> AddressExchange::contacts() const {
  std::vector<Contact> known;
  known.reserve(tasks_.size());
  for (const DeviceName& task : tasks_) known.push_back(*membership_->contact_of(membership_->member_of(task)));
  return known;
}

std::vector<DeviceName> AddressExchange::awaited() const {
  if (!is_task_0()) return {tasks_.front()};
  std::vector<DeviceName> missing = tasks_;
  std::erase_if(missing, [this](const DeviceName& task) { return registered_.contains(task); });
  return missing;
}

Async<> AddressExchange::register_own_address() {
  const Contact task_0{tasks_.front()};
  const MemberId member = co_await membership_->reach(task_0, membership_->self(), false);
  RegisterAddress request{.known = contacts()};
  const RegisterAddress::Reply reply = co_await membership_->call(member, std::move(request));
  for (const Contact& contact : reply.contacts) membership_->learn_address(contact, member);
  registered_with_ = member;
}

std::string AddressExchange::where_it_listens() const {
  return fmt::format(
      "{} listened on {}{}", membership_->own_task().str(), bound_.str(),
      bound_.is_loopback()
          ? ", which no other host can reach: across hosts, give a secret and meet at task 0's own address"
          : "");
}

Async<> AddressExchange::exchange() {
  // Task 0 keeps the time for everyone, because only it can say who is missing.
  if (!is_task_0()) {
    const Result<> answered = co_await attempt(register_own_address());
    if (answered) co_return;
    const Error& error = answered.error();
    if (error.code() != Code::unavailable || error.task() != tasks_.front().str()) throw Error(error);
    throw Error(error.code(), error.message() + "; " + where_it_listens(), error.task());
  }
  const Result<> registered = co_await attempt(within(timeout_, register_own_address()));
  if (registered) co_return;
  if (registered.error().code() != Code::deadline_exceeded) throw Error(registered.error());
  const std::vector<DeviceName> missing = awaited();
  if (missing.empty()) co_return;
  const Error error(Code::unavailable,
                    fmt::format("{} did not register within {} (connect_timeout, or COTERIE_CONNECT_TIMEOUT); {}",
                                list_names(missing), describe(timeout_), where_it_listens()),
                    missing.front().str());
  close(error);
  throw Error(error);
}

Async<> AddressExchange::stay_registered() {
  for (;;) {
    while (!membership_->failure_of(registered_with_)) co_await membership_->changed().wait();
    // Nothing announces a restart of task 0, so it is dialled until it answers.
    co_await sleep(Duration(0.25));
    co_await attempt(register_own_address());
  }
}

Async<Reply> AddressExchange::serve(MemberId from, RegisterAddress request) {
  if (!is_task_0()) throw Error(Code::failed_precondition, "tasks register with " + tasks_.front().str());
  if (const FailurePtr lost = membership_->failure_of(from)) throw Error(lost->error);
  if (!std::ranges::equal(request.known, tasks_, {}, &Contact::task)) {
    throw Error(Code::invalid_argument,
                fmt::format("cluster_size is {} on {}, but {} on {}", tasks_.size(), tasks_.front().str(),
                            request.known.size(), membership_->contact_of(from)->task.str()));
  }
  for (const Contact& contact : request.known) {
    // Task 0's own request also lists the tasks that have only greeted it, whose registration may yet be refused.
    if (contact.address.empty() || (from == membership_->self() && contact.task != tasks_.front())) continue;
    if (contact.task != tasks_.front()) membership_->learn_address(contact, from);
    registered_.insert(contact.task);
  }
  if (registered_.size() == tasks_.size()) all_registered_.notify();
  while (registered_.size() < tasks_.size()) co_await all_registered_.wait();
  co_return RegisterAddress::Reply{contacts()};
}

}  // namespace coterie::detail
