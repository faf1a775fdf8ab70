#pragma once

#include <coterie/base/clock.hpp>

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "wire/messages.hpp"
#include "wire/trace_messages.hpp"

namespace coterie::detail {

/// One session's trace: a bounded buffer that counts what it has no room for. It is used on the strand.
class Recorder {
 public:
  /// No client gets more room than `quota` marks.
  Recorder(const Clock& clock, std::size_t quota) : clock_(clock), quota_(quota) {}

  bool on() const noexcept { return on_; }
  void add(const TraceRecord& mark) {
    if (marks_.size() + leaving_.size() < capacity_) return marks_.push_back(mark);
    ++dropped_;
  }
  /// A value that is handed to the link to `peer`, or whose last byte has come from it.
  void add_transfer(TraceRecord::Kind kind, MemberId peer, const Value& value);

  /// `op_names` are by the ops' numbers.
  Tracing::Reply obey(const Tracing& request, const std::vector<std::string>& op_names);

  static std::int64_t ticks(Instant instant) noexcept {
    return std::chrono::nanoseconds(instant.time_since_epoch()).count();
  }

 private:
  std::uint32_t number_of(const std::string& channel);
  void collect(std::optional<StepId> step, Tracing::Reply& reply);

  const Clock& clock_;
  const std::size_t quota_;
  bool on_ = false;
  std::size_t capacity_ = 0;
  std::uint64_t dropped_ = 0;
  std::vector<TraceRecord> marks_;
  /// Chosen by a `collect`, and not yet sent.
  std::vector<TraceRecord> leaving_;
  /// The ops' names, and then the channels'.
  std::vector<std::string> names_;
  std::map<std::string, std::uint32_t> channels_;
};

}  // namespace coterie::detail
