#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/collective_call.hpp"

namespace coterie::detail {

/// What a trace recorded. Its values are numbered: first the parameters, then each node's outputs in turn.
struct Graph {
  struct Node {
    enum class Kind : std::uint8_t { capture, put, copy, run, collective };

    Kind kind = Kind::run;
    /// The node's device, which may stand for wherever an argument lives.
    std::shared_ptr<const DeviceState> device{};
    std::uint32_t first_output = 0;
    std::uint32_t outputs = 1;
    std::vector<std::uint32_t> inputs{};
    std::vector<std::uint32_t> predecessors{};
    std::string op{};
    std::vector<Attribute> attributes{};
    std::uint64_t turn = 0;
    CallSite site{};
    /// The innermost function that the op was written in.
    std::string function{};
    Tensor tensor{};
    Handle captured{};

    /// A collective has these in place of `device`, `inputs` and `predecessors`, and an output for each rank.
    struct Rank {
      std::shared_ptr<const DeviceState> device;
      std::optional<std::uint32_t> input{};
      std::optional<std::uint32_t> after{};
    };
    CollectiveSpec spec{};
    std::vector<Rank> ranks{};
  };

  std::string name;
  std::uint32_t parameters = 0;
  std::uint32_t values = 0;
  std::vector<Node> nodes{};
  std::vector<std::uint32_t> outputs{};
};

/// While it exists, this thread's calls on the context are recorded in it instead of being issued.
class Trace {
 public:
  Trace(std::shared_ptr<ContextState> context, std::string name, std::size_t parameters);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  /// This thread's innermost trace on `context`, or null.
  static Trace* of(ContextState& context) { return context.traces_open == 0 ? nullptr : find(context); }
  /// Throws the error for a function's value or device that is used outside its trace.
  [[noreturn]] static void refuse(const TraceTag& tag);

  std::span<Handle> parameters() noexcept { return parameters_; }
  void run(const std::shared_ptr<const DeviceState>& device, OpName op, Arguments arguments, std::span<Handle> outputs);
  Handle put(const std::shared_ptr<const DeviceState>& device, Tensor tensor);
  Handle copy(const Handle& source, const std::shared_ptr<const DeviceState>& device);
  void collective(const CollectiveCall& call, std::span<Handle> results);
  Graph finish(std::vector<Handle> results);

 private:
  static Trace* find(ContextState& context);

  std::uint32_t value_of(const Handle& handle);
  std::uint32_t add(Graph::Node node);
  Handle handle_for(std::uint32_t value, const std::shared_ptr<const DeviceState>& device) const;
  std::uint32_t join_unused_results();

  const std::shared_ptr<ContextState> context_;
  const std::shared_ptr<const TraceTag> tag_;
  Trace* outer_ = nullptr;
  std::size_t depth_ = 1;
  CallSite last_site_;
  Graph graph_;
  std::vector<Handle> parameters_;
  std::map<const HandleState*, std::uint32_t> captured_;
};

}  // namespace coterie::detail
