#pragma once

#include <coterie/cluster/timeline.hpp>

#include <map>
#include <memory>
#include <optional>

#include "membership/membership.hpp"

namespace coterie::detail {

/// Switches the `Recorder` of every task of a session, and joins their records into a `Timeline` on this task's clock.
/// Used on the session's strand.
class TraceCollector {
 public:
  TraceCollector(std::shared_ptr<Strand> strand, std::shared_ptr<Membership> membership)
      : strand_(std::move(strand)), membership_(std::move(membership)) {}

  /// Without `options` it stops the recorders.
  static Async<> switch_all(std::shared_ptr<TraceCollector> self, std::optional<TracingOptions> options);
  /// `step` is as the library numbers it.
  static Async<Timeline> collect(std::shared_ptr<TraceCollector> self, std::optional<StepId> step);
  /// Starts the recorder of a member that has just been linked, if this task started the others.
  void start_on(MemberId member);

 private:
  /// In nanoseconds: when, by this task's clock, another's was how far ahead of it, give or take how much.
  struct ClockReading {
    double at = 0;
    double offset = 0;
    double error = 0;
  };
  struct TaskTrace;

  Async<Tracing::Reply> ask(View::Member member, Tracing request);
  Async<ClockReading> read_clock(View::Member member);
  static Async<> switch_one(std::shared_ptr<TraceCollector> self, View::Member member, Tracing request);
  static Async<> fetch(std::shared_ptr<TraceCollector> self, std::shared_ptr<TaskTrace> trace,
                       std::optional<StepId> step);

  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<Membership> membership_;
  Tracing last_switch_;
  std::optional<Instant> first_started_;
  /// The largest capacity that has been asked for.
  std::uint64_t most_records_ = 0;
  std::map<MemberId, ClockReading> first_readings_;
};

}  // namespace coterie::detail
