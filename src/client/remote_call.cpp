#include <coterie/client/remote_call.hpp>

namespace coterie::detail {
namespace {

void end_call(RemoteCall& call, Buffer result) {
  // Dropping the arguments may run the user's code, so they outlive the change.
  const Buffer arguments = std::exchange(call.payload, std::move(result));
  std::vector<Handle> handles;
  std::function<void()> on_end;
  if (call.rare) {
    on_end.swap(call.rare->on_end);
    handles.swap(call.rare->handles);
    call.rare->had_handles = !handles.empty();
    call.rare->alarm.reset();
  }
  if (call.listener) call.listener->on_ended(call);
  if (call.stage.exchange(RemoteCall::Stage::ended, std::memory_order_acq_rel) == RemoteCall::Stage::awaited)
    std::exchange(call.waiter, {}).set();
  if (on_end) on_end();
}

}  // namespace

void RemoteCall::succeed(Buffer result) {
  if (!has_ended()) end_call(*this, std::move(result));
}

void RemoteCall::fail(const Error& error, std::uint64_t origin) {
  if (has_ended()) return;
  extras().error = blame(error, {}, procedure);
  rare->origin = origin;
  end_call(*this, {});
}

CallPtr make_call(std::string_view procedure, const std::string& signature, const Tensor& arguments,
                  std::vector<Handle> handles) {
  CallPtr call = std::allocate_shared<RemoteCall>(Recycled<RemoteCall>());
  call->procedure = procedure;
  call->signature = &signature;
  call->payload = TensorAccess::buffer(arguments);
  if (!handles.empty()) call->extras().handles = std::move(handles);
  return call;
}

Tensor as_encoded(Buffer payload) {
  const std::size_t size = payload.size();
  return TensorAccess::wrap(DType::u8, {size}, std::move(payload));
}

PendingCall::~PendingCall() {
  try {
    if (wanted_) cancel();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the call then runs to its end.
  }
}

void PendingCall::cancel() {
  if (call_ && !call_->has_ended()) port_->cancel(call_);
}

Async<> PendingCall::wait() {
  const Future<> ended;
  call_->waiter = ended.promise();
  auto stage = RemoteCall::Stage::open;
  if (!call_->stage.compare_exchange_strong(stage, RemoteCall::Stage::awaited, std::memory_order_acq_rel)) {
    std::exchange(call_->waiter, {}).set();
  }
  try {
    if (!ended.ready_soon()) co_await ended.wait();
    ended.take();
  } catch (const std::exception&) {
    if (call_->has_ended()) co_return;
    cancel();
    wanted_ = false;
    throw cancelled_while("the call had not ended", {}, call_->procedure);
  }
}

Tensor PendingCall::take() {
  const RemoteCall::Extras* extras = call_->rare.get();
  if (extras == nullptr || !extras->error) return as_encoded(std::move(call_->payload));
  if (extras->origin != 0) port_->mark_seen(extras->origin);
  throw Error(*extras->error);
}

}  // namespace coterie::detail
