#include <coterie/client/handle.hpp>

#include "client/driver.hpp"
#include "client/trace.hpp"
#include "kernel/builtin.hpp"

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

void write_fetch(HandleState& handle, bool with_tensor, detail::Promise<Tensor> promise) {
  Outbox::Writer writer(*handle.device->context->outbox, handle.step);
  writer.check_open();
  const detail::Id transfer = writer.fetch(handle.member, handle.id, with_tensor, std::move(promise));
  if (with_tensor) handle.last_fetch.store(transfer, std::memory_order_relaxed);
}

/// Takes over the transfer of a fetch whose wait was cancelled, if that is still under way.
void fetch_again(const std::shared_ptr<HandleState>& state, const detail::Promise<Tensor>& promise) {
  const auto driver = state->device->context->driver.lock();
  try {
    if (!driver || !driver->resume_fetch(state->last_fetch, promise)) write_fetch(*state, true, promise);
  } catch (const Error& error) {
    promise.fail(error);
  }
}

detail::Future<Tensor> request(const std::shared_ptr<HandleState>& state, bool with_tensor) {
  HandleState& handle = checked(state);
  if (handle.trace) detail::Trace::refuse(*handle.trace);
  detail::Future<Tensor> result;
  if (with_tensor && handle.fetch_cancelled.load(std::memory_order_relaxed) && handle.fetch_cancelled.exchange(false)) {
    handle.device->context->strand->post([state, promise = result.promise()] { fetch_again(state, promise); });
  } else {
    write_fetch(handle, with_tensor, result.promise());
  }
  return result;
}

Async<Tensor> fetch_value(std::shared_ptr<HandleState> state) {
  const detail::Future<Tensor> fetched = request(state, true);
  if (!fetched.ready_soon()) co_await fetched.wait();
  Tensor tensor;
  try {
    tensor = fetched.take();
  } catch (const Error& error) {
    if (error.code() == Code::cancelled) state->fetch_cancelled = true;
    throw;
  }
  if (!tensor) throw Error(Code::invalid_argument, "the op has no output to fetch; await ready() instead");
  co_return tensor;
}

Async<> await_value(std::shared_ptr<HandleState> state) {
  const detail::Future<Tensor> ended = request(state, false);
  if (!ended.ready_soon()) co_await ended.wait();
  ended.take();
}

Async<detail::Description> read_description(Handle described) {
  const Tensor fetched = co_await described.fetch();
  const std::span<const std::int64_t> numbers = fetched.values<std::int64_t>();
  if (numbers.empty() || static_cast<std::uint64_t>(numbers[0]) >= detail::dtype_count)
    throw Error(Code::data_loss, "the description of the tensor has no dtype");
  co_return detail::Description{static_cast<DType>(numbers[0]), Shape(numbers.subspan(1))};
}

template <class T>
Async<T> field_of(Async<detail::Description> wait, T detail::Description::* field) {
  const detail::Description description = co_await std::move(wait);
  co_return description.*field;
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

Async<detail::Description> detail::describe(const Handle& handle) {
  check_not_tracing(ClientAccess::state(handle));
  return read_description(handle.device().run({builtin::describe, {}}, handle));
}

Async<DType> Handle::dtype() const { return field_of(detail::describe(*this), &detail::Description::dtype); }

Async<Shape> Handle::shape() const { return field_of(detail::describe(*this), &detail::Description::shape); }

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
