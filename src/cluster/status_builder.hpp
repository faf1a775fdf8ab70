#pragma once

#include <coterie/cluster/status.hpp>

#include <cstdint>
#include <string>
#include <vector>

#include "cluster/view.hpp"

namespace coterie::detail {

/// Gathers the links and the waits of a task's sessions, in bounded memory.
class StatusBuilder {
 public:
  static constexpr std::size_t most_waits = 1000;

  explicit StatusBuilder(bool with_waits) : with_waits_(with_waits) {}

  bool with_waits() const noexcept { return with_waits_; }
  /// Sets the session that later calls of `add_link`, `add_wait` and `task_of` refer to.
  void begin_session(std::uint64_t context, ViewPtr view);
  DeviceName task_of(MemberId member) const;

  void add_link(MemberId peer, LinkStatus link);
  /// `step` is the internal id (see `to_internal_step`), and `since` comes from `coarse_now`.
  void add_wait(Wait::Kind kind, std::string what, StepId step, Instant since, std::vector<DeviceName> awaited = {});
  void count_unlisted(std::size_t waits) noexcept { status_.unlisted_waits += waits; }

  /// Returns the status, with the longest waits first and the version filled in.
  TaskStatus finish() &&;

 private:
  void keep_longest();

  const bool with_waits_;
  const Instant now_ = coarse_now();
  std::uint64_t context_ = 0;
  ViewPtr view_;
  TaskStatus status_;
};

}  // namespace coterie::detail
