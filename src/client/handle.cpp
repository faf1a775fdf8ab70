#include <coterie/client/handle.hpp>

#include "client/trace.hpp"

namespace coterie {
namespace {

using detail::ClientAccess;
using detail::HandleState;
using detail::Outbox;

HandleState& checked(const std::shared_ptr<HandleState>& state) {
  if (!state) throw Error(Code::failed_precondition, "the handle is empty");
  return *state;
}

/// Called when a wait is created. A wait is lazy, so by the time that it is awaited the trace has returned.
void check_not_tracing(const std::shared_ptr<HandleState>& state) {
  if (!state || detail::Trace::of(*state->device->context) == nullptr) return;
  throw Error(Code::failed_precondition, "a value cannot be fetched or awaited inside a trace, which only records ops");
}

detail::Future<Tensor> request(const HandleState& handle, bool with_tensor) {
  if (handle.trace) detail::Trace::refuse(*handle.trace);
  detail::Future<Tensor> result;
  Outbox::Writer writer(*handle.device->context->outbox, handle.step);
  writer.check_open();
  writer.fetch(handle.member, handle.id, with_tensor, result.promise());
  return result;
}

Async<Tensor> fetch_value(std::shared_ptr<HandleState> state) {
  const detail::Future<Tensor> fetched = request(checked(state), true);
  if (!fetched.ready_soon()) co_await fetched.wait();
  Tensor tensor = fetched.take();
  if (!tensor) throw Error(Code::invalid_argument, "the op has no output to fetch; await ready() instead");
  co_return tensor;
}

Async<> await_value(std::shared_ptr<HandleState> state) {
  const detail::Future<Tensor> ended = request(checked(state), false);
  if (!ended.ready_soon()) co_await ended.wait();
  ended.take();
}

}  // namespace

detail::HandleState::~HandleState() {
  if (id == 0 || trace) return;
  try {
    Outbox::Writer writer(*device->context->outbox);
    writer.release(member, id);
    for (const Mirror& mirror : mirrors) writer.release(mirror.member, mirror.id);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the tensor then lasts until its context ends.
  }
}

Async<Tensor> Handle::fetch() const {
  check_not_tracing(state_);
  return fetch_value(state_);
}

Async<> Handle::ready() const {
  check_not_tracing(state_);
  return await_value(state_);
}

Device Handle::device() const { return ClientAccess::make<Device>(checked(state_).device); }

Handle Handle::to(const Device& device) const {
  const HandleState& source = checked(state_);
  const auto& target = detail::state_of(device);
  if (target->context != source.device->context) {
    throw Error(Code::invalid_argument, "the handle and the device belong to different contexts");
  }
  if (detail::Trace* trace = detail::Trace::of(*target->context)) return trace->copy(*this, target);
  if (source.trace) detail::Trace::refuse(*source.trace);
  auto copy = detail::make_recycled<HandleState>(target);
  Outbox::Writer writer(*target->context->outbox, target->step ? target->step_id() : source.step);
  writer.check_open();
  copy->member = detail::member_of(*target, writer);
  if (copy->member == source.member && target->index == source.device->index) return *this;
  writer.check_room(*copy->member);
  copy->id = writer.copy(source.member, source.id, copy->member, target->index, true);
  return ClientAccess::make<Handle>(std::move(copy));
}

}  // namespace coterie
