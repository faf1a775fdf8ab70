#include "dataflow/recorder.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

namespace coterie::detail {
namespace {

/// Reserves huge pages. Untouched memory is free, whereas growing and page faults would cost more than recording.
void make_room(std::vector<TraceRecord>& records, std::size_t capacity) {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  constexpr std::size_t most_at_once = 4'000'000;
  try {
    records.reserve(std::min(capacity, most_at_once));
  } catch (const std::bad_alloc&) {
    return;  // it grows as it fills
  }
  void* first = records.data();
  std::size_t bytes = records.capacity() * sizeof(TraceRecord);
  if (std::align(huge_page, huge_page, first, bytes) != nullptr)
    madvise(first, bytes / huge_page * huge_page, MADV_HUGEPAGE);
}

}  // namespace

void Recorder::add_transfer(TraceRecord::Kind kind, MemberId peer, const Value& value) {
  if (value.stage == Value::Stage::offered || value.stage == Value::Stage::announced) return;
  const std::int64_t now = ticks(clock_.now());
  add({.start = now,
       .end = now,
       .step = value.channel.step,
       .id = value.transfer != 0 ? value.transfer : value.serial | (std::uint64_t{1} << 63U),
       .bytes = carried_bytes(value.outcome.tensor),
       .name = number_of(value.channel.name),
       .peer = peer,
       .kind = kind,
       .failed = value.outcome.failure != nullptr});
}

void Recorder::add_collective(CollectiveSpec::Kind kind, std::uint16_t device, StepId step, Instant start,
                              std::size_t bytes, bool failed) {
  add({.start = ticks(start),
       .end = ticks(clock_.now()),
       .step = step,
       .id = 1,
       .bytes = bytes,
       .name = number_of(to_string(kind)),
       .device = device,
       .kind = TraceRecord::Kind::collective,
       .failed = failed});
}

std::uint32_t Recorder::number_of(std::string_view name) {
  constexpr std::size_t most_names = 4096;
  if (const auto known = numbers_.find(name); known != numbers_.end()) return known->second;
  if (numbers_.size() >= most_names && !name.empty()) name = "(another channel)";
  const auto next = static_cast<std::uint32_t>(devices_.ops().size() + numbers_.size());
  return numbers_.try_emplace(std::string(name), next).first->second;
}

Tracing::Reply Recorder::serve(const Tracing& request, const View& view) {
  Tracing::Reply reply;
  if (request.action == Tracing::Action::start) {
    capacity_ = std::min<std::uint64_t>(request.capacity, devices_.quotas().trace_events);
    make_room(records_, capacity_);
  }
  if (request.action == Tracing::Action::start || request.action == Tracing::Action::stop) {
    on_ = request.action == Tracing::Action::start;
  }
  if (request.action == Tracing::Action::collect) collect(request.step, view, reply);
  if (records_.empty() && collected_.empty()) {
    numbers_.clear();
    if (!on_) records_.shrink_to_fit();
  }
  reply.now = ticks(clock_.now());
  return reply;
}

void Recorder::collect(std::optional<StepId> step, const View& view, Tracing::Reply& reply) {
  const auto wanted = [&](const TraceRecord& record) { return !step || record.step == *step; };
  // A collection that was cancelled leaves records in `collected_`. They go back if this one is for another step.
  if (!std::ranges::all_of(collected_, wanted)) {
    records_.insert(records_.end(), collected_.begin(), collected_.end());
    collected_.clear();
  }
  if (collected_.empty()) {
    std::ranges::copy_if(records_, std::back_inserter(collected_), wanted);
    std::erase_if(records_, wanted);
  }
  constexpr std::size_t page = 32'768;
  const std::size_t left = collected_.size() - std::min(page, collected_.size());
  reply.records.assign(collected_.begin() + static_cast<std::ptrdiff_t>(left), collected_.end());
  collected_.resize(left);
  if (left == 0) collected_.shrink_to_fit();
  reply.dropped = std::exchange(dropped_, 0);
  reply.more = left != 0;

  for (const auto& op : devices_.ops()) reply.names.push_back(op->name);
  reply.names.resize(reply.names.size() + numbers_.size());
  for (const auto& [name, number] : numbers_) reply.names[number] = name;
  std::map<MemberId, std::uint32_t> peers;
  for (TraceRecord& record : reply.records) {
    if (record.kind != TraceRecord::Kind::sent && record.kind != TraceRecord::Kind::arrived) continue;
    const auto [known, fresh] = peers.try_emplace(record.peer, static_cast<std::uint32_t>(reply.names.size()));
    const View::Member* peer = fresh ? view.find(record.peer) : nullptr;
    if (fresh) reply.names.push_back(peer != nullptr ? peer->task.str() : "/job:departed");
    record.peer = known->second;
  }
}

}  // namespace coterie::detail
