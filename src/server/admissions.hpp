#pragma once

#include <coterie/base/log.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "link/link.hpp"

namespace coterie::detail {

/// Limits the rate of log lines that anyone can provoke, so that they cannot fill the log.
class LineBudget {
 public:
  static constexpr Duration period{10.0};

  /// So many `lines` may be logged in each `period`.
  explicit LineBudget(std::size_t lines) noexcept : lines_(lines) {}

  /// Logs `line` if the budget allows. The first line after some were left out says how many.
  void spend(const LogSink& sink, Instant now, LogLevel level, std::string line);

 private:
  std::size_t lines_;
  std::size_t left_ = 0;
  std::uint64_t skipped_ = 0;
  Instant renewal_ = Instant::min();
};

/// Tracks a server's connections until a session owns them, on its strand. It bounds those that have yet to finish
/// their handshake (the quota `strangers`), and counts and logs all that end without a session.
class Admissions {
 public:
  enum class Refusal : std::uint8_t { unauthenticated, protocol, timeout, strangers, hangup };
  static constexpr std::array refusal_names{"unauthenticated", "protocol", "timeout", "strangers", "hangup"};

  /// How long a connection may take over its handshake, and then again to name its context.
  static constexpr Duration handshake_timeout{10.0};

  Admissions(const Clock& clock, std::size_t most_strangers, LogSink sink)
      : clock_(clock), most_strangers_(most_strangers), log_(std::move(sink)) {}

  /// The link that `handshake` gives; none if it fails, or is dropped for a newer one. This object must outlive it.
  Async<LinkHold> admit(std::string peer, Async<LinkHold> handshake);
  /// Drops the older half of the strangers, for a process that is out of descriptors before the quota is reached.
  void make_room();
  /// Counts and logs a connection that has ended, or is about to, with no session.
  void refuse(const std::string& peer, const Error& cause);

  std::size_t strangers() const noexcept { return strangers_.size(); }
  std::uint64_t arrived() const noexcept { return arrived_; }
  /// The number of refused connections, indexed by `Refusal`.
  const std::array<std::uint64_t, refusal_names.size()>& refused() const noexcept { return refused_; }

 private:
  class Stranger;

  void drop_oldest(std::string why);

  const Clock& clock_;
  const std::size_t most_strangers_;
  const LogSink log_;
  std::map<std::uint64_t, Stranger*> strangers_;  // by arrival
  std::uint64_t arrived_ = 0;
  std::array<std::uint64_t, refusal_names.size()> refused_{};
  LineBudget quota_lines_{1};
  LineBudget fault_lines_{50};
  LineBudget hangup_lines_{50};
};

}  // namespace coterie::detail
