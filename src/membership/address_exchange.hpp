#pragma once

#include <set>
#include <vector>

#include "membership/mesh.hpp"

namespace coterie::detail {

/// How tasks that know only their rank, and where task 0 listens, learn each other's addresses.
class AddressExchange : public std::enable_shared_from_this<AddressExchange> {
 public:
  AddressExchange(std::shared_ptr<Mesh> mesh, std::vector<DeviceName> tasks, Duration timeout)
      : mesh_(std::move(mesh)), tasks_(std::move(tasks)), timeout_(timeout) {}

  /// Ends once this task knows every address. Throws `unavailable`, naming who is missing, after the timeout.
  static Async<> enrol(std::shared_ptr<AddressExchange> self);
  /// Enrols again whenever task 0 has restarted, since that knows nobody.
  static Async<> renew(std::shared_ptr<AddressExchange> self);

  // On task 0.
  void on_call(MemberId from, const RegisterAddress& request, Promise<Reply> answer);

  std::vector<Contact> contacts() const;
  /// Those who have yet to register here or, on any other task, task 0.
  std::vector<DeviceName> awaited() const;

 private:
  static Async<> ask(std::shared_ptr<AddressExchange> self);

  const std::shared_ptr<Mesh> mesh_;
  const std::vector<DeviceName> tasks_;
  const Duration timeout_;
  std::set<DeviceName> registered_;
  std::vector<Promise<Reply>> waiting_;
  MemberId enrolled_with_ = 0;
};

}  // namespace coterie::detail
