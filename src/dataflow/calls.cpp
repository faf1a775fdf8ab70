// The executor's part in calls of procedures. Each `invoke` gets exactly one `Answer`, unless the session ends first.

#include <algorithm>

#include "dataflow/executor.hpp"

namespace coterie::detail {

namespace {

constexpr std::uint64_t brief_nanoseconds = 5'000;
constexpr int most_brevity = 16;

}  // namespace

bool Executor::is_brief(std::uint32_t procedure) const noexcept {
  return procedure < brevity_.size() && brevity_[procedure] >= most_brevity / 2;
}

void Executor::open_call(Node* node, const CallDetails& details) {
  if (!calls_.insert(node->instruction.id, node)) throw Error(Code::data_loss, "two calls have the same id");
  CallState& call = *(node->call = std::allocate_shared<CallState>(Recycled<CallState>()));
  call.clock = {strand_, &strand_->clock()};
  call.id = details.call;
  call.attempt = details.attempt;
  call.pooled = details.pooled;
  if (details.timeout != 0)
    call.deadline = later(call.clock->now(), std::chrono::duration<double, std::nano>(details.timeout));
  if (draining_ && call.pooled) decline(node);
}

/// The node stays in whatever queue it is in, and ends without running when its turn comes.
bool Executor::decline(Node* node) {
  if (!node->call->leave_waiting(CallState::Stage::withdrawn)) return false;
  host_.send(client_member, Answer{.id = node->instruction.id, .declined = true});
  return true;
}

void Executor::withdraw(const Withdraw& request) {
  Node* const* found = closed_ ? nullptr : calls_.find(request.id);
  if (found == nullptr) return;
  Node* node = *found;
  const bool declined = decline(node);
  if (!declined && !request.stop) return;
  // Later calls of its order must not wait for its operands.
  if (declined && node->missing != 0 && node->instruction.amount != 0) return abandon({&node, 1});
  node->call->cancelled = true;
  if (node->coroutine) node->coroutine->cancel();
}

void Executor::begin_drain() {
  if (std::exchange(draining_, true)) return;
  for (Node* node = nodes_.front(); node != nullptr; node = nodes_.after(node)) {
    node->before_drain = true;
    ++before_drain_;
    // One with handles stays, since they may be here, and would be gone before it could run elsewhere.
    if (node->call && node->call->pooled && node->instruction.inputs == 1) decline(node);
  }
}

void Executor::end_call(Node* node, std::span<Tensor> outputs, FailurePtr failure) {
  const Instruction& instruction = node->instruction;
  const CallState& call = *node->call;
  calls_.take(instruction.id);
  if (call.stage == CallState::Stage::withdrawn) return;
  // One slow call may only have lost its core for a moment, but a mistake stalls the loop, so two count for much.
  brevity_.resize(device_set_->ops().size());
  const int change = call.nanoseconds_run < brief_nanoseconds ? 1 : -most_brevity / 2;
  brevity_[instruction.op] = static_cast<std::int8_t>(std::clamp(brevity_[instruction.op] + change, 0, most_brevity));
  if (call.must_stop()) {  // the kernel may have returned half a result
    const Error error = call.is_late() ? Error(Code::deadline_exceeded, "the call's timeout ran out")
                                       : Error(Code::cancelled, "the call was cancelled");
    failure = make_failure(blame(error, task_, name_of(instruction)), instruction.id);
  }
  Tensor result = failure ? Tensor() : std::move(outputs[0]);
  host_.send(client_member,
             Answer{instruction.id, false, call.nanoseconds_run, {std::move(result), std::move(failure)}});
}

}  // namespace coterie::detail
