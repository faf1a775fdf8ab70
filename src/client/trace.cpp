#include "client/trace.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "kernel/builtin.hpp"

namespace coterie::detail {

using NodeKind = Graph::Node::Kind;

Trace::Trace(std::shared_ptr<ContextState> context, std::string name, std::size_t parameters)
    : context_(std::move(context)), tag_(std::make_shared<const TraceTag>(TraceTag{name})), graph_{std::move(name)} {
  graph_.values = graph_.parameters = static_cast<std::uint32_t>(parameters);
  for (std::uint32_t i = 0; i < parameters; ++i) {
    parameters_.push_back(handle_for(
        i, std::make_shared<const DeviceState>(DeviceState{.context = context_, .trace = tag_, .parameter = i})));
  }
  const std::lock_guard lock(context_->traces_mutex);
  if (const auto outer = context_->traces.find(std::this_thread::get_id()); outer != context_->traces.end()) {
    depth_ = outer->second->depth_ + 1;
  }
  if (depth_ > context_->limits.function_nesting) {
    throw Error(
        Code::resource_exhausted,
        fmt::format("function '{}' is traced inside {} others (the limit function_nesting)", graph_.name, depth_ - 1));
  }
  outer_ = std::exchange(context_->traces[std::this_thread::get_id()], this);
  ++context_->traces_open;
}

Trace::~Trace() {
  const std::lock_guard lock(context_->traces_mutex);
  context_->traces[std::this_thread::get_id()] = outer_;
  if (outer_ == nullptr) context_->traces.erase(std::this_thread::get_id());
  --context_->traces_open;
}

Trace* Trace::find(ContextState& context) {
  const std::lock_guard lock(context.traces_mutex);
  const auto found = context.traces.find(std::this_thread::get_id());
  return found != context.traces.end() ? found->second : nullptr;
}

void Trace::refuse(const TraceTag& tag) {
  throw Error(Code::failed_precondition,
              fmt::format("a value of function '{}' was used outside its trace, where it stands for nothing: return it "
                          "from the function, and use what a call gives",
                          tag.function));
}

Handle Trace::handle_for(std::uint32_t value, const std::shared_ptr<const DeviceState>& device) const {
  auto state = std::make_shared<HandleState>(device);
  state->trace = tag_;
  state->id = value;
  return ClientAccess::make<Handle>(std::move(state));
}

std::uint32_t Trace::value_of(const Handle& handle) {
  const auto& state = ClientAccess::state(handle);
  if (!state || state->device->context != context_) {
    throw Error(Code::invalid_argument,
                fmt::format("function '{}' uses a handle that is empty, or of another context", graph_.name));
  }
  if (state->trace == tag_) return static_cast<std::uint32_t>(state->id);
  if (state->trace) refuse(*state->trace);
  const auto known = captured_.find(state.get());
  if (known != captured_.end()) return known->second;
  return captured_[state.get()] = add({.kind = NodeKind::capture, .device = state->device, .captured = handle});
}

std::uint32_t Trace::add(Graph::Node node) {
  const std::size_t most_values = std::min<std::size_t>(context_->limits.function_values, INT32_MAX);
  if (node.device->trace && node.device->trace != tag_) refuse(*node.device->trace);
  if (graph_.values + node.outputs > most_values) {
    throw Error(
        Code::resource_exhausted,
        fmt::format("function '{}' has more than {} values (the limit function_values)", graph_.name, most_values));
  }
  node.first_output = std::exchange(graph_.values, graph_.values + node.outputs);
  return graph_.nodes.emplace_back(std::move(node)).first_output;
}

void Trace::run(const std::shared_ptr<const DeviceState>& device, OpName op, Arguments arguments,
                std::span<Handle> outputs) {
  if (op.site.file != nullptr) last_site_ = op.site;
  Graph::Node node{
      .device = device,
      .outputs = static_cast<std::uint32_t>(outputs.size()),
      .op = std::string(op.text),
      .attributes = std::move(arguments.attributes),
      .turn = arguments.turn,
      .site = op.site.after && op.site.file == nullptr ? CallSite{last_site_.file, last_site_.line, true} : op.site,
      .function = arguments.function.empty() ? graph_.name : std::string(arguments.function)};
  for (const Arguments::Input& input : arguments.inputs) {
    node.inputs.push_back(value_of(input.handle != nullptr ? *input.handle : put(device, *input.tensor)));
  }
  for (const Handle* handle : arguments.predecessors) node.predecessors.push_back(value_of(*handle));
  std::uint32_t value = add(std::move(node));
  for (Handle& output : outputs) output = handle_for(value++, device);
}

void Trace::collective(const CollectiveCall& call, std::span<Handle> results) {
  Graph::Node node{.kind = NodeKind::collective,
                   .device = call.ranks[0].device,
                   .outputs = static_cast<std::uint32_t>(results.size()),
                   .spec = call.spec};
  for (const auto& [device, input, after] : call.ranks) {
    if (device->trace && device->trace != tag_) refuse(*device->trace);
    Graph::Node::Rank& rank = node.ranks.emplace_back(Graph::Node::Rank{device});
    if (input) rank.input = value_of(input);
    if (after) rank.after = value_of(after);
  }
  const std::uint32_t first = add(std::move(node));
  for (std::uint32_t rank = 0; rank < results.size(); ++rank)
    results[rank] = handle_for(first + rank, call.ranks[rank].device);
}

Handle Trace::put(const std::shared_ptr<const DeviceState>& device, Tensor tensor) {
  return handle_for(add({.kind = NodeKind::put, .device = device, .tensor = std::move(tensor)}), device);
}

Handle Trace::copy(const Handle& source, const std::shared_ptr<const DeviceState>& device) {
  return handle_for(add({.kind = NodeKind::copy, .device = device, .inputs = {value_of(source)}}), device);
}

/// Adds a `builtin::join` op that ends when every other op has, and returns its value.
std::uint32_t Trace::join_unused_results() {
  std::vector<bool> used(graph_.values);
  for (const Graph::Node& node : graph_.nodes) {
    if (node.kind != NodeKind::run) continue;
    for (const std::uint32_t value : node.inputs) used[value] = true;
    for (const std::uint32_t value : node.predecessors) used[value] = true;
  }
  Graph::Node join{.op = std::string(builtin::join)};
  for (const Graph::Node& node : graph_.nodes) {
    for (std::uint32_t rank = 0; rank < node.ranks.size(); ++rank) {
      join.device = node.ranks[rank].device;
      join.predecessors.push_back(node.first_output + rank);
    }
    if (node.kind != NodeKind::run || used[node.first_output]) continue;
    join.device = node.device;
    join.predecessors.push_back(node.first_output);
  }
  if (!join.device)
    throw Error(Code::invalid_argument, fmt::format("function '{}' runs no op and returns nothing", graph_.name));
  if (join.predecessors.size() > Op::any_number) {
    throw Error(Code::resource_exhausted, fmt::format("function '{}' returns nothing, and ends in more than {} ops",
                                                      graph_.name, Op::any_number));
  }
  return add(std::move(join));
}

Graph Trace::finish(std::vector<Handle> results) {
  for (const Handle& result : results) graph_.outputs.push_back(value_of(result));
  if (results.empty()) graph_.outputs.push_back(join_unused_results());
  return std::move(graph_);
}

}  // namespace coterie::detail
