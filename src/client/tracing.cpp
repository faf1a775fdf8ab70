// The driver's part in tracing: it switches every task's recorder, and joins their marks on its own clock.

#include <algorithm>
#include <cmath>

#include "client/driver.hpp"

namespace coterie::detail {

/// One task's marks, as they came.
struct Driver::Harvest {
  std::shared_ptr<Member> member;
  bool whole = false;
  ClockReading clock{};
  std::vector<Tracing::Reply> pages{};
};

namespace {

/// Gathers events, and pairs the two ends of each transfer.
class Splicer {
 public:
  explicit Splicer(const View& view) : view_(view) {}

  /// `start` and `end` are on the client's clock.
  void add(const Member& member, const TraceRecord& mark, const std::string& name, Duration start, Duration end) {
    Timeline::Event event{.name = name, .step = mark.step, .start = start, .bytes = mark.bytes, .failed = mark.failed};
    if (mark.kind == TraceRecord::Kind::op) {
      event.source = event.place = place_of({member.id, mark.device}, [&] { return member.name_of(mark.device); });
      event.duration = end - start;
      event.ops = static_cast<std::uint32_t>(mark.id);
      return timeline_.events.push_back(std::move(event));
    }
    const bool sent = mark.kind == TraceRecord::Kind::sent;
    const MemberId from = sent ? member.id : mark.peer;
    const MemberId to = sent ? mark.peer : member.id;
    const auto [half, fresh] = halves_.try_emplace({from, to, mark.id}, timeline_.events.size());
    if (!fresh) {
      Timeline::Event& other = timeline_.events[half->second];
      other.duration = std::max(sent ? other.start - start : start - other.start, Duration::zero());
      if (sent) other.start = start;
      other.failed = other.failed || mark.failed;
      halves_.erase(half);
      return;
    }
    event.kind = Timeline::Event::Kind::transfer;
    event.place = task_of(to);
    event.source = task_of(from);
    if (name.empty()) event.name = to == client_member ? "fetch" : "copy";
    if (name.empty() && from == client_member) event.name = "put";
    timeline_.events.push_back(std::move(event));
  }

  Timeline& timeline() noexcept { return timeline_; }

 private:
  static constexpr std::uint32_t no_device = ~0U;

  template <class F>
  std::uint32_t place_of(std::pair<MemberId, std::uint32_t> key, F name) {
    const auto [known, fresh] = places_.try_emplace(key, static_cast<std::uint32_t>(timeline_.places.size()));
    if (fresh) timeline_.places.push_back(name());
    return known->second;
  }

  std::uint32_t task_of(MemberId id) {
    return place_of({id, no_device}, [&] {
      const View::Member* member = view_.find(id);
      return member != nullptr ? member->task : DeviceName("/job:departed");
    });
  }

  const View& view_;
  Timeline timeline_;
  std::map<std::pair<MemberId, std::uint32_t>, std::uint32_t> places_;
  std::map<std::tuple<MemberId, MemberId, std::uint64_t>, std::size_t> halves_;
};

}  // namespace

Async<Tracing::Reply> Driver::ask_recorder(std::shared_ptr<Driver> self, MemberId member, Tracing request) {
  if (self->closed_) throw Error(*self->closed_);
  if (member == client_member) co_return self->session_->trace(request);
  const auto link = self->links_.find(member);
  if (link == self->links_.end()) throw Error(Code::unavailable, "the task is lost");
  co_return co_await link->second->call(request);
}

/// The task read its clock at some time between the question and the answer, so each exchange bounds the offset.
Async<Driver::ClockReading> Driver::read_clock(std::shared_ptr<Driver> self, std::shared_ptr<Member> member) {
  const auto now = [&] { return static_cast<double>(Recorder::ticks(self->strand_->clock().now())); };
  double least = -HUGE_VAL;
  double most = HUGE_VAL;
  for (int exchange = 0; exchange < 8; ++exchange) {
    const double asked = now();
    const Tracing::Reply reply = co_await ask_recorder(self, member->id, Tracing());
    least = std::max(least, static_cast<double>(reply.now) - now());
    most = std::min(most, static_cast<double>(reply.now) - asked);
  }
  // Tasks on one host read one clock, unless they are in time namespaces of their own.
  const bool shared = member->host == self->members_.at(client_member)->host && least <= 0 && most >= 0;
  co_return shared ? ClockReading{now(), 0, 0} : ClockReading{now(), (least + most) / 2, std::abs(most - least) / 2};
}

Async<> Driver::switch_recorder(std::shared_ptr<Driver> self, std::shared_ptr<Member> member, Tracing request) {
  // A task that is lost, or too old to trace, shows as missing when the trace is collected.
  const Result<Tracing::Reply> switched = co_await attempt(ask_recorder(self, member->id, request));
  if (!switched || request.action != Tracing::Action::start || self->first_readings_.contains(member->id)) co_return;
  const Result<ClockReading> reading = co_await attempt(read_clock(self, member));
  if (reading) self->first_readings_.emplace(member->id, *reading);
}

Async<> Driver::switch_tracing(std::shared_ptr<Driver> self, std::optional<TracingOptions> options) {
  if (options && options->capacity == 0) throw Error(Code::invalid_argument, "a trace's capacity must be positive");
  if (self->closed_) throw Error(*self->closed_);
  self->collect();
  const Tracing request{options ? Tracing::Action::start : Tracing::Action::stop, options ? options->capacity : 0};
  self->tracing_ = request;
  self->most_marks_ = std::max(self->most_marks_, request.capacity);
  if (options && !self->traced_since_) self->traced_since_ = self->strand_->clock().now();
  std::erase_if(self->first_readings_, [&](const auto& reading) { return !self->members_.contains(reading.first); });
  std::vector<Async<>> calls;
  for (const auto& [id, member] : self->members_) calls.push_back(switch_recorder(self, member, request));
  co_await all(std::move(calls));
  if (self->closed_) throw Error(*self->closed_);
}

Async<> Driver::harvest(std::shared_ptr<Driver> self, std::shared_ptr<Harvest> harvest, std::optional<StepId> step) {
  harvest->clock = co_await read_clock(self, harvest->member);
  const Tracing request{.action = Tracing::Action::collect, .step = step};
  // No task was given more room than the client ever asked for, so one that goes on past that is not heard out.
  for (std::size_t marks = 0; marks <= self->most_marks_ && !harvest->whole;) {
    const Tracing::Reply& page = harvest->pages.emplace_back(co_await ask_recorder(self, harvest->member->id, request));
    harvest->whole = !page.more || page.marks.empty();
    marks += page.marks.size();
  }
}

Async<Timeline> Driver::collect_trace(std::shared_ptr<Driver> self, std::optional<StepId> step) {
  if (!self->traced_since_) throw Error(Code::failed_precondition, "nothing has been traced: call start_tracing first");
  const auto origin = static_cast<double>(Recorder::ticks(*self->traced_since_));
  self->collect();
  const ViewPtr view = self->session_->view();
  std::vector<std::shared_ptr<Harvest>> harvests;
  std::vector<Async<Result<>>> calls;
  for (const auto& [id, member] : self->members_) {
    calls.push_back(attempt(harvest(self, harvests.emplace_back(std::make_shared<Harvest>(Harvest{member})), step)));
  }
  co_await all(std::move(calls));
  if (self->closed_) throw Error(*self->closed_);

  Splicer splicer(*view);
  Timeline& timeline = splicer.timeline();
  for (const std::shared_ptr<Harvest>& one : harvests) {
    if (!one->whole) timeline.missing.push_back(one->member->task);
    if (one->pages.empty()) continue;
    const ClockReading last = one->clock;
    const ClockReading first = self->first_readings_.try_emplace(one->member->id, last).first->second;
    timeline.clock_error = std::max(timeline.clock_error, Duration(std::max(first.error, last.error) / 1e9));
    // Clocks drift, so the offset is interpolated between the two readings.
    const auto aligned = [&](std::int64_t ticks) {
      const double roughly = static_cast<double>(ticks) - last.offset;
      const double along = last.at > first.at ? std::clamp((roughly - first.at) / (last.at - first.at), 0., 1.) : 1;
      return Duration((static_cast<double>(ticks) - std::lerp(first.offset, last.offset, along) - origin) / 1e9);
    };
    for (const Tracing::Reply& page : std::exchange(one->pages, {})) {
      timeline.dropped += page.dropped;
      for (const TraceRecord& mark : page.marks)
        splicer.add(*one->member, mark, page.names[mark.name], aligned(mark.start), aligned(mark.end));
    }
  }
  std::ranges::sort(timeline.events, {}, &Timeline::Event::start);
  co_return std::move(timeline);
}

}  // namespace coterie::detail
