#include "session/trace_collector.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "dataflow/recorder.hpp"

namespace coterie::detail {

/// One task's records, as they came.
struct TraceCollector::TaskTrace {
  View::Member member;
  bool whole = false;
  ClockReading clock{};
  std::vector<Tracing::Reply> pages{};
};

namespace {

/// Turns records into events, and pairs the two ends of each transfer.
class TimelineBuilder {
 public:
  /// Throws an `Error` for a record that makes no sense.
  template <class Align>
  void add(const View::Member& member, const Tracing::Reply& page, Align aligned) {
    const std::uint32_t task = place_of(member.task);
    std::map<std::uint16_t, std::uint32_t> devices{{Recorder::whole_task, task}};
    std::map<std::uint32_t, std::uint32_t> peers;
    for (const TraceRecord& record : page.records) {
      Timeline::Event event{.name = page.names[record.name],
                            .step = to_public_step(record.step),
                            .start = aligned(record.start),
                            .bytes = record.bytes,
                            .failed = record.failed};
      if (record.kind == TraceRecord::Kind::sent || record.kind == TraceRecord::Kind::arrived) {
        if (record.peer >= page.names.size()) throw Error(Code::data_loss, "a transfer of a trace has no other end");
        if (!peers.contains(record.peer)) peers.emplace(record.peer, place_of(page.names[record.peer]));
        add_transfer(std::move(event), record, task, peers[record.peer]);
        continue;
      }
      if (!devices.contains(record.device)) devices.emplace(record.device, place_of(member.name_of(record.device)));
      if (record.kind == TraceRecord::Kind::collective) event.kind = Timeline::Event::Kind::collective;
      event.source = event.place = devices[record.device];
      event.duration = aligned(record.end) - event.start;
      event.ops = static_cast<std::uint32_t>(record.id);
      timeline.events.push_back(std::move(event));
    }
    timeline.dropped += page.dropped;
  }

  Timeline timeline;

 private:
  void add_transfer(Timeline::Event event, const TraceRecord& record, std::uint32_t task, std::uint32_t peer) {
    const bool sent = record.kind == TraceRecord::Kind::sent;
    event.kind = Timeline::Event::Kind::transfer;
    event.source = sent ? task : peer;
    event.place = sent ? peer : task;
    const auto [half, fresh] = halves_.try_emplace({event.source, event.place, record.id}, timeline.events.size());
    if (fresh) {
      if (event.name.empty() && timeline.places[event.source] == client_) event.name = "put";
      if (event.name.empty()) event.name = timeline.places[event.place] == client_ ? "fetch" : "copy";
      return timeline.events.push_back(std::move(event));
    }
    Timeline::Event& other = timeline.events[half->second];
    other.duration = std::max(sent ? other.start - event.start : event.start - other.start, Duration::zero());
    if (sent) other.start = event.start;
    other.failed = other.failed || record.failed;
    halves_.erase(half);
  }

  std::uint32_t place_of(const DeviceName& name) {
    const auto [known, fresh] = places_.try_emplace(name, static_cast<std::uint32_t>(timeline.places.size()));
    if (fresh) timeline.places.push_back(name);
    return known->second;
  }

  const DeviceName client_ = DeviceName::of_task("client", 0);
  std::map<DeviceName, std::uint32_t> places_;
  /// The events of which one end has been seen, by sender, receiver and id.
  std::map<std::tuple<std::uint32_t, std::uint32_t, std::uint64_t>, std::size_t> halves_;
};

}  // namespace

Async<Tracing::Reply> TraceCollector::ask(View::Member member, Tracing request) {
  if (const FailurePtr lost = membership_->failure_of(member.id)) throw Error(lost->error);
  const Contact task{member.task};
  const MemberId reached = co_await membership_->reach(task, membership_->self(), false);
  co_return co_await membership_->call(reached, request);
}

/// The task read its clock at some time between the question and the answer, so each exchange bounds the offset.
Async<TraceCollector::ClockReading> TraceCollector::read_clock(View::Member member) {
  const auto now = [&] { return static_cast<double>(Recorder::ticks(strand_->clock().now())); };
  double least = -HUGE_VAL;
  double most = HUGE_VAL;
  Tracing::Reply reply;
  for (int exchange = 0; exchange < 8; ++exchange) {
    const double asked = now();
    reply = co_await ask(member, Tracing());
    least = std::max(least, static_cast<double>(reply.now) - now());
    most = std::min(most, static_cast<double>(reply.now) - asked);
  }
  // Tasks on one host read one clock, unless they are in time namespaces of their own.
  const bool shared = reply.host == Network::of(strand_->executor())->host() && least <= 0 && most >= 0;
  co_return shared ? ClockReading{now(), 0, 0} : ClockReading{now(), (least + most) / 2, std::abs(most - least) / 2};
}

Async<> TraceCollector::switch_one(std::shared_ptr<TraceCollector> self, View::Member member, Tracing request) {
  // A task that cannot be switched shows as missing when the trace is collected.
  const Result<Tracing::Reply> switched = co_await attempt(self->ask(member, request));
  if (!switched || request.action != Tracing::Action::start || self->first_readings_.contains(member.id)) co_return;
  const Result<ClockReading> reading = co_await attempt(self->read_clock(member));
  if (reading) self->first_readings_.emplace(member.id, *reading);
}

Async<> TraceCollector::switch_all(std::shared_ptr<TraceCollector> self, std::optional<TracingOptions> options) {
  if (options && options->capacity == 0) throw Error(Code::invalid_argument, "a trace's capacity must be positive");
  self->membership_->check_open();
  const Tracing request{options ? Tracing::Action::start : Tracing::Action::stop, options ? options->capacity : 0};
  self->last_switch_ = request;
  self->most_records_ = std::max(self->most_records_, request.capacity);
  if (options && !self->first_started_) self->first_started_ = self->strand_->clock().now();
  const ViewPtr view = self->membership_->view();
  std::erase_if(self->first_readings_, [&](const auto& reading) { return !view->find(reading.first); });
  std::vector<Async<>> calls;
  for (const View::Member& member : view->members) calls.push_back(switch_one(self, member, request));
  co_await all(std::move(calls));
  self->membership_->check_open();
}

void TraceCollector::start_on(MemberId member) {
  if (last_switch_.action == Tracing::Action::start) membership_->links().link_to(member)->tell(last_switch_);
}

Async<> TraceCollector::fetch(std::shared_ptr<TraceCollector> self, std::shared_ptr<TaskTrace> trace,
                              std::optional<StepId> step) {
  trace->clock = co_await self->read_clock(trace->member);
  const Tracing request{.action = Tracing::Action::collect, .step = step};
  // No task was given more room than `most_records_`, so one that sends more is not heard out.
  for (std::size_t records = 0; records <= self->most_records_ && !trace->whole;) {
    const Tracing::Reply& page = trace->pages.emplace_back(co_await self->ask(trace->member, request));
    trace->whole = !page.more || page.records.empty();
    records += page.records.size();
  }
}

Async<Timeline> TraceCollector::collect(std::shared_ptr<TraceCollector> self, std::optional<StepId> step) {
  if (!self->first_started_)
    throw Error(Code::failed_precondition, "nothing has been traced: call start_tracing first");
  const auto origin = static_cast<double>(Recorder::ticks(*self->first_started_));
  std::vector<std::shared_ptr<TaskTrace>> traces;
  std::vector<Async<Result<>>> calls;
  for (const View::Member& member : self->membership_->view()->members)
    calls.push_back(attempt(fetch(self, traces.emplace_back(std::make_shared<TaskTrace>(TaskTrace{member})), step)));
  co_await all(std::move(calls));
  self->membership_->check_open();

  TimelineBuilder builder;
  Timeline& timeline = builder.timeline;
  for (const std::shared_ptr<TaskTrace>& trace : traces) {
    if (!trace->pages.empty()) {
      const ClockReading last = trace->clock;
      const ClockReading first = self->first_readings_.try_emplace(trace->member.id, last).first->second;
      timeline.clock_error = std::max(timeline.clock_error, Duration(std::max(first.error, last.error) / 1e9));
      // Clocks drift, so the offset is interpolated between the two readings.
      const auto aligned = [&](std::int64_t ticks) {
        const double roughly = static_cast<double>(ticks) - last.offset;
        const double along = last.at > first.at ? std::clamp((roughly - first.at) / (last.at - first.at), 0., 1.) : 1;
        return Duration((static_cast<double>(ticks) - std::lerp(first.offset, last.offset, along) - origin) / 1e9);
      };
      try {
        for (const Tracing::Reply& page : std::exchange(trace->pages, {})) builder.add(trace->member, page, aligned);
      } catch (const Error&) {
        trace->whole = false;
      }
    }
    if (!trace->whole) timeline.missing.push_back(trace->member.task);
  }
  std::ranges::sort(timeline.events, {}, &Timeline::Event::start);
  co_return std::move(timeline);
}

}  // namespace coterie::detail
