#include <coterie/client/handle.hpp>

#include "client/state.hpp"

namespace coterie {
namespace {

using detail::ClientAccess;
using detail::HandleState;
using detail::Outbox;

HandleState& checked(const std::shared_ptr<HandleState>& state) {
  if (!state) throw Error(Code::failed_precondition, "the handle is empty");
  return *state;
}

detail::Future<Tensor> request(const HandleState& handle, bool with_tensor) {
  detail::Future<Tensor> result;
  Outbox::Writer writer(*handle.device->context->outbox);
  writer.check_open();
  writer.fetch(handle.member, handle.id, with_tensor, result.promise());
  return result;
}

Async<Tensor> fetch_value(std::shared_ptr<HandleState> state) {
  Tensor tensor = co_await request(checked(state), true).get();
  if (!tensor) throw Error(Code::invalid_argument, "the op has no output to fetch; await ready() instead");
  co_return tensor;
}

Async<> await_value(std::shared_ptr<HandleState> state) { co_await request(checked(state), false).get(); }

}  // namespace

detail::HandleState::~HandleState() {
  if (id == 0) return;
  try {
    Outbox::Writer writer(*device->context->outbox);
    writer.release(member, id);
    for (const Mirror& mirror : mirrors) writer.release(mirror.member, mirror.id);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the tensor then lasts until its context ends.
  }
}

Async<Tensor> Handle::fetch() const { return fetch_value(state_); }

Async<> Handle::ready() const { return await_value(state_); }

Device Handle::device() const { return ClientAccess::make<Device>(checked(state_).device); }

Handle Handle::to(const Device& device) const {
  const HandleState& source = checked(state_);
  const auto& target = detail::state_of(device);
  if (target->context != source.device->context) {
    throw Error(Code::invalid_argument, "the handle and the device belong to different contexts");
  }
  auto copy = std::make_shared<HandleState>(target);
  Outbox::Writer writer(*target->context->outbox);
  writer.check_open();
  copy->member = detail::member_of(*target, writer);
  if (copy->member == source.member && target->index == source.device->index) return *this;
  writer.check_room(*copy->member);
  copy->id = writer.copy(source.member, source.id, copy->member, target->index, true);
  return ClientAccess::make<Handle>(std::move(copy));
}

}  // namespace coterie
