#pragma once

#include <coterie/base/clock.hpp>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dataflow/device_set.hpp"
#include "wire/messages.hpp"
#include "wire/trace_messages.hpp"

namespace coterie::detail {

/// One session's trace of ops, transfers and collectives: a bounded buffer that counts the records it has no room for.
/// Used on the session's strand.
class Recorder {
 public:
  /// The `device` of a record that belongs to the task as a whole.
  static constexpr std::uint16_t whole_task = 0xffff;

  /// `devices` gives the ops' names and the quota `trace_events`.
  Recorder(const Clock& clock, const DeviceSet& devices) : clock_(clock), devices_(devices) {}

  bool on() const noexcept { return on_; }
  void add(const TraceRecord& record) {
    if (records_.size() + collected_.size() < capacity_) return records_.push_back(record);
    ++dropped_;
  }
  /// Records a value that is handed to the link to `peer`, or whose last byte has come from it.
  void add_transfer(TraceRecord::Kind kind, MemberId peer, const Value& value);
  /// Records a collective that ends now.
  void add_collective(CollectiveSpec::Kind kind, std::uint16_t device, StepId step, Instant start, std::size_t bytes,
                      bool failed);

  /// `view` names the other ends of transfers, whose member ids may mean nothing to the caller.
  Tracing::Reply serve(const Tracing& request, const View& view);

  static std::int64_t ticks(Instant instant) noexcept {
    return std::chrono::nanoseconds(instant.time_since_epoch()).count();
  }

 private:
  std::uint32_t number_of(std::string_view name);
  void collect(std::optional<StepId> step, const View& view, Tracing::Reply& reply);

  const Clock& clock_;
  const DeviceSet& devices_;
  bool on_ = false;
  std::size_t capacity_ = 0;
  std::uint64_t dropped_ = 0;
  std::vector<TraceRecord> records_;
  /// The records that a `collect` has chosen, and that have not been sent yet.
  std::vector<TraceRecord> collected_;
  /// The numbers of the channels' and collectives' names, which follow those of the ops.
  std::map<std::string, std::uint32_t, std::less<>> numbers_;
};

}  // namespace coterie::detail
