#include <coterie/client/function.hpp>

#include <algorithm>
#include <list>

#include <fmt/format.h>

#include "client/placer.hpp"
#include "client/plan.hpp"

namespace coterie {
namespace detail {

class FunctionState {
 public:
  /// The arguments of one call, all as handles.
  struct Call {
    std::vector<Handle> arguments;
    /// Bit i is set if argument i was given as a tensor, which may go anywhere even under `Placement::strict`.
    std::uint32_t tensors = 0;
    std::shared_ptr<StepState> step;
  };

  FunctionState(std::shared_ptr<ContextState> context, Graph graph)
      : context_(std::move(context)), graph_(std::move(graph)) {}
  FunctionState(const FunctionState&) = delete;
  FunctionState& operator=(const FunctionState&) = delete;
  ~FunctionState() {
    Outbox::Writer writer(*context_->outbox);
    for (const FunctionPlan& plan : plans_) unregister(plan, writer);
  }

  const std::shared_ptr<ContextState>& context() const noexcept { return context_; }
  const Graph& graph() const noexcept { return graph_; }

  /// Calls the function by sending one instruction to each task that has a part of it.
  void call(const Call& call, std::span<Handle> results) {
    std::vector<std::string> log;
    {
      Outbox::Writer writer(*context_->outbox, call.step ? call.step->id : 0);
      writer.check_open();
      if (call.step) call.step->check_open(writer);
      const FunctionPlan& plan = plan_for(call.arguments, writer);
      check(plan, call, writer);

      Placer placer(*context_, writer, log);
      const Id base = writer.new_ids(plan.span);
      for (const FunctionPlan::Share& share : plan.shares) {
        SmallVector<Id, 8> operands;
        for (const FunctionPlan::Binding& binding : share.bindings)
          operands.push_back(place(binding, share.member, call, placer));
        writer.call(share.member, *share.part, base, call.step ? call.step->id : 0, operands);
        for (const StepId step : share.steps) writer.touch(share.member, step);
      }
      placer.release_temporaries();
      for (std::size_t i = 0; i < results.size(); ++i) results[i] = result(plan, i, base, call, results);
    }
    for (const std::string& line : log) detail::log(context_->placement_log, LogLevel::info, line);
  }

  /// Issues the ops one by one: into an outer function's trace, or for `Mode::sync`.
  void replay(const Call& call, std::span<Handle> results) const {
    std::vector<Handle> values = call.arguments;
    values.resize(graph_.values);
    const auto resolve = [&](const std::shared_ptr<const DeviceState>& traced) {
      const auto state = traced->trace ? ClientAccess::state(values[traced->parameter])->device : traced;
      const std::shared_ptr<StepState>& step = traced->step ? traced->step : call.step;
      return step ? in_step(state, step) : state;
    };
    for (const Graph::Node& node : graph_.nodes) {
      const auto device = ClientAccess::make<Device>(resolve(node.device));
      const std::span<Handle> outputs = std::span(values).subspan(node.first_output, node.outputs);
      if (node.kind == Graph::Node::Kind::capture) outputs[0] = node.captured;
      if (node.kind == Graph::Node::Kind::put) outputs[0] = device.put(node.tensor);
      if (node.kind == Graph::Node::Kind::copy) outputs[0] = values[node.inputs[0]].to(device);
      if (node.kind == Graph::Node::Kind::collective) {
        CollectiveCall collective{node.spec, {}};
        for (const auto& [where, input, after] : node.ranks)
          collective.ranks.push_back(
              {resolve(where), input ? values[*input] : Handle(), after ? values[*after] : Handle()});
        issue_collective(collective, outputs);
      }
      if (node.kind != Graph::Node::Kind::run) continue;

      Arguments arguments = gather(node.attributes);
      arguments.turn = node.turn;
      arguments.function = node.function;
      for (const std::uint32_t value : node.inputs)
        arguments.add(std::array{is_tensor(call, value) ? values[value].to(device) : values[value]});
      for (const std::uint32_t value : node.predecessors) arguments.predecessors.push_back(&values[value]);
      issue_op(device, {node.op, node.site}, std::move(arguments), outputs);
    }
    for (std::size_t i = 0; i < results.size(); ++i) results[i] = values[graph_.outputs[i]];
  }

 private:
  static bool is_tensor(const Call& call, std::uint32_t value) noexcept {
    return value < call.arguments.size() && ((call.tensors >> value) & 1U) != 0;
  }
  static const Handle& outside(const Graph::Node* capture, std::uint32_t value, const Call& call) noexcept {
    return capture != nullptr ? capture->captured : call.arguments[value];
  }

  /// Finds or makes the plan for `arguments`. After a task is replaced or an argument moves, a new plan is made, and
  /// each task is sent its part.
  const FunctionPlan& plan_for(std::span<const Handle> arguments, Outbox::Writer& writer) {
    constexpr std::size_t most_plans = 1024;
    for (auto plan = plans_.begin(); plan != plans_.end(); ++plan) {
      if (!plan->matches_arguments(arguments) || !plan->is_current() || plan->exhaustions != writer.exhaustions())
        continue;
      plans_.splice(plans_.begin(), plans_, plan);
      return *plan;
    }
    FunctionPlan fresh = FunctionPlan::make(graph_, arguments, writer);
    plans_.remove_if([&](const FunctionPlan& plan) {
      const bool orphaned =
          std::ranges::any_of(plan.members, [](const auto& entry) { return entry.second->failure != nullptr; });
      const bool stale = orphaned || plan.exhaustions != writer.exhaustions() ||
                         (plans_.size() >= most_plans && &plan == &plans_.back());
      if (stale) unregister(plan, writer);
      return stale;
    });
    fresh.exhaustions = writer.exhaustions();
    for (FunctionPlan::Share& share : fresh.shares) {
      share.part->id = writer.new_ids();
      writer.define(share.member, share.part);
      for (FunctionPlan::Binding& binding : share.bindings) {
        if (binding.node == nullptr || binding.node->kind != Graph::Node::Kind::put) continue;
        binding.constant = writer.put(share.member, binding.device, binding.node->tensor);
      }
    }
    return plans_.emplace_front(std::move(fresh));
  }

  static void unregister(const FunctionPlan& plan, Outbox::Writer& writer) {
    for (const FunctionPlan::Share& share : plan.shares) {
      writer.release(share.member, share.part->id);
      for (const FunctionPlan::Binding& binding : share.bindings) {
        if (binding.constant != 0) writer.release(share.member, binding.constant);
      }
    }
  }

  void check(const FunctionPlan& plan, const Call& call, const Outbox::Writer& writer) const {
    for (const StepState* step : plan.steps) step->check_open(writer);
    for (const FunctionPlan::Share& share : plan.shares) {
      writer.check_room(*share.member);
      if (context_->placement != Placement::strict) continue;
      for (const FunctionPlan::Binding& binding : share.bindings) {
        if (binding.constant != 0 || !binding.with_tensor || !binding.silent || is_tensor(call, binding.value))
          continue;
        const DeviceName& home = ClientAccess::state(outside(binding.node, binding.value, call))->device->name;
        const DeviceName needed = FunctionPlan::Location{share.member, binding.device}.name();
        const std::string input =
            binding.node != nullptr ? "a captured handle" : fmt::format("input {}", binding.value);
        if (home != needed) throw Error(Code::invalid_argument, misplaced(input, home, needed), {}, graph_.name);
      }
    }
  }

  static Id place(const FunctionPlan::Binding& binding, const std::shared_ptr<Member>& member, const Call& call,
                  Placer& placer) {
    if (binding.constant != 0) return binding.constant;
    if (binding.departed) return placer.failure(binding.departed, member, binding.device);
    HandleState& handle = *ClientAccess::state(outside(binding.node, binding.value, call));
    return binding.with_tensor ? placer.input(handle, member, binding.device)
                               : placer.predecessor(handle, member, binding.device);
  }

  static Handle result(const FunctionPlan& plan, std::size_t index, Id base, const Call& call,
                       std::span<Handle> earlier) {
    const FunctionPlan::Output& output = plan.outputs[index];
    if (!output.device) return outside(output.node, output.value, call);
    for (std::size_t i = 0; i < index; ++i) {
      if (plan.outputs[i].device && plan.outputs[i].id == output.id) return earlier[i];
    }
    auto state = detail::make_recycled<HandleState>(output.device);
    state->member = output.member;
    state->id = base + output.id;
    if (state->step == 0 && call.step) state->step = call.step->id;
    return ClientAccess::make<Handle>(std::move(state));
  }

  const std::shared_ptr<ContextState> context_;
  const Graph graph_;
  std::list<FunctionPlan> plans_;  // the latest used first; guarded by the outbox's lock
};

namespace {

FunctionState& checked(const std::shared_ptr<FunctionState>& state) {
  if (!state) throw Error(Code::failed_precondition, "the function is empty: get one from Context::trace");
  return *state;
}

}  // namespace

Function trace_function(const std::shared_ptr<ContextState>& context, std::string name, std::size_t parameters,
                        const std::function<std::vector<Handle>(std::span<Handle>)>& body) {
  Trace trace(context, std::move(name), parameters);
  Graph graph = trace.finish(body(trace.parameters()));
  return ClientAccess::make<Function>(std::make_shared<FunctionState>(context, std::move(graph)));
}

}  // namespace detail

std::string Function::name() const { return detail::checked(state_).graph().name; }

std::size_t Function::inputs() const { return detail::checked(state_).graph().parameters; }

std::size_t Function::outputs() const { return detail::checked(state_).graph().outputs.size(); }

Function Function::in(const Step& step) const {
  Function bound = *this;
  bound.step_ = detail::ClientAccess::state(step);
  if (!bound.step_ || bound.step_->context != detail::checked(state_).context()) {
    throw Error(Code::invalid_argument, "the step is empty, or belongs to another context", {}, name());
  }
  return bound;
}

void Function::issue(const detail::Arguments& arguments, std::span<Handle> results) const {
  detail::FunctionState& function = detail::checked(state_);
  const auto refuse = [&](const std::string& why) { throw Error(Code::invalid_argument, why, {}, name()); };
  if (!arguments.attributes.empty() || !arguments.predecessors.empty())
    refuse("a function takes only handles and tensors");
  if (arguments.inputs.size() != inputs()) {
    refuse(fmt::format("the function takes {} input{}, but was given {}", inputs(), inputs() == 1 ? "" : "s",
                       arguments.inputs.size()));
  }
  if (results.size() != outputs())
    refuse(fmt::format("the function has {0} outputs, not {1}: use call<{0}>", outputs(), results.size()));

  const bool tracing = detail::Trace::of(*function.context()) != nullptr;
  detail::FunctionState::Call call{.arguments = {}, .step = step_};
  for (const detail::Arguments::Input& input : arguments.inputs) {
    const std::size_t index = call.arguments.size();
    if (input.tensor != nullptr) {
      call.tensors |= 1U << index;
      call.arguments.push_back(detail::ClientAccess::make<Context>(function.context()).local().put(*input.tensor));
      continue;
    }
    const auto& handle = detail::ClientAccess::state(call.arguments.emplace_back(*input.handle));
    if (!handle || handle->device->context != function.context()) {
      refuse(fmt::format("input {} is an empty handle, or belongs to another context", index));
    }
    if (handle->trace && !tracing) detail::Trace::refuse(*handle->trace);
  }
  if (tracing || function.context()->mode == Mode::sync) {
    function.replay(call, results);
  } else {
    function.call(call, results);
  }
}

}  // namespace coterie
