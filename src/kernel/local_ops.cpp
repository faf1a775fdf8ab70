#include <coterie/kernel/local_ops.hpp>

#include <algorithm>

#include "base/refuse.hpp"

namespace coterie {

struct LocalOps::State {
  Registry ops;
  detail::DeviceContext device;
};

LocalOps::LocalOps(Registry ops, std::size_t threads) {
  const auto state = std::make_shared<State>();
  state->ops = std::move(ops);
  state->device.device = "/device:CPU:0";
  state->device.threads = std::make_shared<detail::Threads>(threads);
  state->device.context_resources = std::make_shared<detail::Resources>();
  state->device.server_resources = std::make_shared<detail::Resources>();
  state_ = state;
}

void LocalOps::invoke(std::string_view name, Given& given, std::span<Tensor> outputs) const try {
  using detail::refuse;
  if (!state_) refuse<Code::failed_precondition>("these ops have been moved from");
  const detail::Op* op = detail::RegistryAccess::find(state_->ops, name);
  if (op == nullptr) refuse<Code::not_found>("there is no such op");
  if (op->coroutine || op->signature)
    refuse<Code::unimplemented>("a procedure or a coroutine needs a context: run it on Context::local");
  const std::size_t count = given.inputs.size();
  if (count < op->min_inputs) refuse("the op needs {} inputs, but was given {}", op->min_inputs, count);
  if (count > op->max_inputs) refuse("the op takes at most {} inputs, but was given {}", op->max_inputs, count);
  if (outputs.size() != std::max(op->outputs, 1U))
    refuse("the op has {} outputs: call run<{}>", op->outputs, std::max(op->outputs, 1U));
  for (std::size_t i = 0; i < count; ++i) {
    if (!given.inputs[i]) refuse("input {} is a tensor that holds nothing", i);
  }
  detail::invoke(*op, state_->device, {given.inputs, outputs.first(op->outputs), given.attributes});
} catch (...) {
  throw detail::blame(detail::to_error(std::current_exception()), {}, name);
}

}  // namespace coterie
