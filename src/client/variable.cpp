#include <coterie/client/variable.hpp>

#include <coterie/client/model_ops.hpp>

#include "client/trace.hpp"
#include "kernel/builtin.hpp"

namespace coterie {
namespace {

namespace builtin = detail::builtin;

/// The `Arguments::turn` that orders the ops on one name. If two names collide, their ops merely wait for each other.
std::uint64_t ordering_key(const detail::DeviceState& device, const std::string& name, Lifetime lifetime) {
  if (device.trace) throw Error(Code::invalid_argument, "'" + name + "' needs a device of its own, not an argument's");
  if (lifetime == Lifetime::step && !device.step) {
    throw Error(Code::failed_precondition,
                "'" + name + "' has Lifetime::step, and so needs a device from Step::device");
  }
  constexpr std::uint64_t fnv_prime = 0x100000001b3U;
  std::uint64_t hash = 0xcbf29ce484222325U;
  const auto mix = [&](std::uint64_t part) { hash = (hash ^ part) * fnv_prime; };
  mix(device.index);
  mix(static_cast<std::uint64_t>(lifetime));
  for (const char c : name) mix(static_cast<unsigned char>(c));
  if (lifetime == Lifetime::step) hash += device.step->id * 0x9e3779b97f4a7c15U;
  return std::max<std::uint64_t>(hash & ~detail::shared_turn_bit, 1) |
         (lifetime == Lifetime::server ? detail::shared_turn_bit : 0);
}

Handle run_in_order(const Device& device, detail::OpName op, const std::string& name, Lifetime lifetime,
                    detail::Arguments arguments) {
  const detail::DeviceState& state = *detail::state_of(device);
  arguments.add(attr("name", name));
  arguments.add(attr("lifetime", static_cast<int>(lifetime)));
  arguments.turn = ordering_key(state, name, lifetime);
  Handle result;
  detail::issue_op(device, op, std::move(arguments), std::span(&result, 1));
  return result;
}

/// Whether a variable's op should wait for `made`, the op that created it. Not once its member is gone, nor in a
/// function, which may outlive that member.
bool should_wait_for_creation(const Handle& made) {
  const auto& state = detail::ClientAccess::state(made);
  if (!state || state->trace || detail::Trace::of(*state->device->context) != nullptr) return false;
  const detail::Outbox::Writer locked(*state->device->context->outbox);
  return !state->member->failure;
}

void list_variable(const Device& device, const std::string& name, Lifetime lifetime, bool listed) {
  if (lifetime == Lifetime::step) return;
  detail::ContextState& context = *detail::state_of(device)->context;
  const std::lock_guard lock(context.variables_mutex);
  if (listed) {
    context.variables.emplace(name, device.name(), lifetime);
  } else {
    context.variables.erase({name, device.name(), lifetime});
  }
}

}  // namespace

Variable Device::variable(std::string name, Lifetime lifetime) const {
  Variable variable;
  variable.device_ = detail::ClientAccess::make<Device>(detail::state_of(*this));
  variable.name_ = std::move(name);
  variable.lifetime_ = lifetime;
  return variable;
}

Variable Device::variable(std::string name, const Handle& initial, Lifetime lifetime) const {
  Variable made = variable(std::move(name), lifetime);
  made.made_ = made.issue({builtin::create_variable, detail::CallSite::unknown()}, detail::gather(initial));
  list_variable(*this, made.name_, lifetime, true);
  return made;
}

Variable Device::variable(std::string name, const Tensor& initial, Lifetime lifetime) const {
  Variable made = variable(std::move(name), lifetime);
  made.made_ = made.issue({builtin::create_variable, detail::CallSite::unknown()}, detail::gather(initial));
  list_variable(*this, made.name_, lifetime, true);
  return made;
}

Device Device::ordered(const std::string& name, Lifetime lifetime) const {
  const auto& device = detail::state_of(*this);
  detail::DeviceState bound = *device;
  bound.turn = ordering_key(*device, name, lifetime);
  bound.plain = detail::plain(device);
  return detail::ClientAccess::make<Device>(std::make_shared<const detail::DeviceState>(std::move(bound)));
}

Handle Device::drop_resource(const std::string& name, Lifetime lifetime) const {
  Handle dropped = run_in_order(*this, {builtin::drop_resource, {}}, name, lifetime, {});
  if (detail::Trace::of(*state_->context) == nullptr) list_variable(*this, name, lifetime, false);
  return dropped;
}

Handle Variable::issue(detail::OpName op, detail::Arguments arguments) const {
  if (!device_) throw Error(Code::failed_precondition, "the variable is empty: get one from Device::variable");
  if (should_wait_for_creation(made_)) arguments.predecessors.push_back(&made_);
  return run_in_order(device_, op, name_, lifetime_, std::move(arguments));
}

Handle Variable::read() const { return issue({builtin::read_variable, {}}, {}); }
Handle Variable::assign(const Handle& value) const {
  return issue({builtin::assign_variable, detail::CallSite::unknown()}, detail::gather(value));
}
Handle Variable::assign(const Tensor& value) const {
  return issue({builtin::assign_variable, detail::CallSite::unknown()}, detail::gather(value));
}
Handle Variable::add(const Handle& delta) const {
  return issue({builtin::add_to_variable, detail::CallSite::unknown()}, detail::gather(delta));
}
Handle Variable::add(const Tensor& delta) const {
  return issue({builtin::add_to_variable, detail::CallSite::unknown()}, detail::gather(delta));
}

Handle Variable::gather(detail::Input indices) const {
  return issue({builtin::gather_from_variable, indices.site}, detail::gather(indices));
}

Handle Variable::scatter_add(detail::Input indices, detail::Input updates) const {
  return issue({builtin::scatter_into_variable, indices.site}, detail::gather(indices, updates));
}

Handle Variable::assign_slice(const ops::Integers& begin, detail::Input value) const {
  return issue({builtin::assign_variable_slice, value.site}, detail::gather(value, attr("begin", begin.values)));
}

Handle ops::attention(detail::Input queries, detail::Input keys, detail::Input values, const Variable& cache,
                      detail::Input position, const AttentionOptions& options) {
  return detail::ClientAccess::issue(cache, {builtin::cached_attention, queries.site},
                                     detail::gather(queries, keys, values, position, detail::attributes_of(options)));
}

}  // namespace coterie
