#pragma once

#include <memory>
#include <set>
#include <vector>

#include "membership/peer_membership.hpp"

namespace coterie::detail {

/// How tasks that know only their rank, and where task 0 listens, learn each other's addresses: each registers with
/// task 0, which answers once all have. The caller of a coroutine keeps this object alive.
class AddressExchange {
 public:
  AddressExchange(std::shared_ptr<PeerMembership> membership, std::vector<DeviceName> tasks, Duration timeout,
                  Address bound)
      : membership_(std::move(membership)), tasks_(std::move(tasks)), timeout_(timeout), bound_(std::move(bound)) {}

  /// Ends once this task knows every address. After the timeout it throws `unavailable`, naming who is missing.
  Async<> exchange();
  /// Registers again whenever task 0 has restarted, since the new process knows no addresses. It never returns.
  Async<> stay_registered();
  /// On task 0.
  Async<Reply> serve(MemberId from, RegisterAddress request);
  void close(const Error& reason) { all_registered_.close(reason); }

  std::vector<Contact> contacts() const;
  /// On task 0, the tasks that have yet to register. On any other, task 0.
  std::vector<DeviceName> awaited() const;

 private:
  bool is_task_0() const { return membership_->own_task() == tasks_.front(); }
  Async<> register_own_address();
  std::string where_it_listens() const;

  const std::shared_ptr<PeerMembership> membership_;
  const std::vector<DeviceName> tasks_;
  const Duration timeout_;
  const Address bound_;
  std::set<DeviceName> registered_;
  Condition all_registered_;
  MemberId registered_with_ = 0;
};

}  // namespace coterie::detail
