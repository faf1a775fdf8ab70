#include "dataflow/recorder.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

namespace coterie::detail {
namespace {

/// Untouched room costs nothing, whereas growing, and faulting small pages in, would cost more than recording does.
void make_room(std::vector<TraceRecord>& marks, std::size_t capacity) {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  constexpr std::size_t most_at_once = 4'000'000;
  try {
    marks.reserve(std::min(capacity, most_at_once));
  } catch (const std::bad_alloc&) {
    return;  // it grows as it fills
  }
  void* first = marks.data();
  std::size_t bytes = marks.capacity() * sizeof(TraceRecord);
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
       .bytes = value.outcome.tensor.size_bytes(),
       .name = number_of(value.channel.name),
       .peer = peer,
       .kind = kind,
       .failed = value.outcome.failure != nullptr});
}

std::uint32_t Recorder::number_of(const std::string& channel) {
  constexpr std::size_t most_channels = 4096;
  if (const auto known = channels_.find(channel); known != channels_.end()) return known->second;
  const std::string name = channels_.size() < most_channels || channel.empty() ? channel : "(another channel)";
  const auto [added, fresh] = channels_.try_emplace(name, static_cast<std::uint32_t>(names_.size()));
  if (fresh) names_.push_back(name);
  return added->second;
}

Tracing::Reply Recorder::obey(const Tracing& request, const std::vector<std::string>& op_names) {
  Tracing::Reply reply;
  if (names_.empty()) names_ = op_names;
  if (request.action == Tracing::Action::start) {
    capacity_ = std::min<std::uint64_t>(request.capacity, quota_);
    make_room(marks_, capacity_);
  }
  if (request.action == Tracing::Action::start || request.action == Tracing::Action::stop) {
    on_ = request.action == Tracing::Action::start;
  }
  if (request.action == Tracing::Action::collect) collect(request.step, reply);
  if (marks_.empty() && leaving_.empty()) {
    names_.resize(op_names.size());
    channels_.clear();
    if (!on_) marks_.shrink_to_fit();
  }
  reply.now = ticks(clock_.now());
  return reply;
}

void Recorder::collect(std::optional<StepId> step, Tracing::Reply& reply) {
  const auto wanted = [&](const TraceRecord& mark) { return !step || mark.step == *step; };
  // What a collection that was given up left behind goes back, if this one is for another step.
  if (!std::ranges::all_of(leaving_, wanted)) {
    marks_.insert(marks_.end(), leaving_.begin(), leaving_.end());
    leaving_.clear();
  }
  if (leaving_.empty()) {
    std::ranges::copy_if(marks_, std::back_inserter(leaving_), wanted);
    std::erase_if(marks_, wanted);
  }
  constexpr std::size_t page = 32'768;
  const std::size_t left = leaving_.size() - std::min(page, leaving_.size());
  reply.marks.assign(leaving_.begin() + static_cast<std::ptrdiff_t>(left), leaving_.end());
  leaving_.resize(left);
  if (left == 0) leaving_.shrink_to_fit();
  reply.names = names_;
  reply.dropped = std::exchange(dropped_, 0);
  reply.more = left != 0;
}

}  // namespace coterie::detail
