#pragma once

#include <coterie/base/promise.hpp>
#include <optional>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "membership/membership.hpp"
#include "wire/store_requests.hpp"

namespace coterie::detail {

/// The store's barriers. One exists while some task waits at it. Used on the holder's strand.
class BarrierTable {
 public:
  /// `in_context` leaves the client out of lists that do not name its job.
  BarrierTable(Membership& membership, bool in_context) : membership_(membership), in_context_(in_context) {}

  /// The caller counts as there until it passes, is lost or calls `leave`, even if it drops the future.
  Future<> arrive(MemberId from, const StoreCall& call);
  /// Gives the tasks that the barrier lacks, and first those that never came.
  std::vector<std::string> leave(MemberId from, const StoreCall& call);
  void on_gone(MemberId member);
  void close(const Error& reason);

 private:
  using Tasks = std::map<MemberId, DeviceName>;

  struct Barrier {
    std::optional<std::vector<DeviceName>> patterns;
    Tasks tasks;
    /// By member, and then by that member's number for the wait.
    std::map<MemberId, std::map<std::int64_t, Promise<>>> waits{};
    std::set<MemberId> left{};
  };

  Tasks resolve(const std::string& name, const std::vector<DeviceName>& patterns) const;
  static void fail(const Barrier& barrier, const Error& error);

  Membership& membership_;
  const bool in_context_;
  std::map<std::string, Barrier> barriers_;
};

}  // namespace coterie::detail
