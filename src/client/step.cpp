#include <coterie/client/step.hpp>

#include <fmt/format.h>

#include "client/driver.hpp"
#include "client/state.hpp"

namespace coterie {
namespace {

using detail::StepState;

const std::shared_ptr<StepState>& checked(const std::shared_ptr<StepState>& state) {
  if (!state) throw Error(Code::failed_precondition, "the step is empty: get one from Context::step");
  return state;
}

/// Releases one share of the step. The last begins to end it, and `ended` waits for that; otherwise it is set at once.
void release_share(StepState& step, const detail::Promise<>& ended) {
  if (--step.shares != 0) {
    ended.set();
    return;
  }
  {
    const detail::Outbox::Writer locked(*step.context->outbox);
    step.ended = true;
  }
  step.context->strand->post([weak = step.context->driver, id = step.id, ended] {
    if (const auto driver = weak.lock()) {
      driver->end_step(id, ended);
    } else {
      ended.set();  // the step went with its context
    }
  });
}

}  // namespace

void detail::StepState::check_open(const Outbox::Writer& /*locked*/) const {
  if (ended) throw Error(Code::aborted, fmt::format("step {} has ended", id));
}

Step::Step(const Step& other) noexcept : state_(other.state_) {
  if (!other.counted_) return;
  // Another thread may end `other` meanwhile, and a step that has ended must not come back.
  std::size_t shares = state_->shares;
  while (shares != 0 && !state_->shares.compare_exchange_weak(shares, shares + 1)) {
  }
  counted_ = shares != 0;
}

Step::Step(Step&& other) noexcept : state_(std::move(other.state_)), counted_(other.counted_.exchange(false)) {}

Step& Step::operator=(Step other) noexcept {
  state_.swap(other.state_);
  other.counted_ = counted_.exchange(other.counted_);
  return *this;
}

Step::~Step() {
  if (counted_) release_share(*state_, {});
}

std::uint64_t Step::id() const { return checked(state_)->id; }

Device Step::device(const DeviceName& name) const {
  return device(detail::ClientAccess::make<Context>(checked(state_)->context).device(name));
}

Device Step::device(const Device& device) const {
  const auto& plain = detail::state_of(device);
  if (plain->context != checked(state_)->context)
    throw Error(Code::invalid_argument, "the device belongs to another context");
  return detail::ClientAccess::make<Device>(detail::in_step(plain, state_));
}

Rendezvous Step::rendezvous() const { return {checked(state_)->context->channels, state_->id, 0}; }

void Step::cancel() const {
  const detail::ContextState& context = *checked(state_)->context;
  // Cancel through the outbox, so that no op issued after this call reaches a task before the cancellation does.
  detail::Outbox::Writer(*context.outbox).cancel(state_->id);
  context.channels->abort(state_->id, detail::cancellation_of(state_->id, {})->error);
}

Async<> Step::end() const {
  Step share;
  share.state_ = state_;
  share.counted_ = counted_.exchange(false);
  return finish(std::move(share));
}

Async<> Step::finish(Step share) {
  checked(share.state_);
  if (!share.counted_.exchange(false)) co_return;
  const detail::Future<> ended;
  release_share(*share.state_, ended.promise());
  co_await ended.get();
}

}  // namespace coterie
