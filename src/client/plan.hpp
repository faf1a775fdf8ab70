#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "client/trace.hpp"

namespace coterie::detail {

/// A function's graph, split into one part for each member that it now runs on, with transfers between the parts.
struct FunctionPlan {
  struct Location {
    std::shared_ptr<Member> member;
    std::uint16_t device = 0;

    DeviceName name() const { return member->name_of(device); }
    friend bool operator==(const Location&, const Location&) = default;
  };

  /// Something that a part takes from outside.
  struct Binding {
    /// A parameter's value, or one that `node` captured or put.
    std::uint32_t value = 0;
    const Graph::Node* node = nullptr;
    std::uint16_t device = 0;
    bool with_tensor = true;
    /// Whether a copy to `device` would be implicit, and not the result of `Handle::to`.
    bool silent = true;
    /// For a `put`: the tensor's id on the member, once the plan is registered.
    Id constant = 0;
    /// If set, the value would have come from this lost or removed member, and the part is given its failure.
    std::shared_ptr<Member> departed{};
  };

  struct Share {
    std::shared_ptr<Member> member;
    std::shared_ptr<Part> part;
    std::vector<Binding> bindings{};
    /// The steps that the part's ops were bound to while they were traced.
    std::set<StepId> steps{};
  };

  /// A result of a part or, without a `device`, a parameter or a capture that is returned as it is.
  struct Output {
    std::shared_ptr<const DeviceState> device{};
    std::shared_ptr<Member> member{};
    Id id = 0;
    std::uint32_t value = 0;
    const Graph::Node* node = nullptr;
  };

  /// Throws, having written nothing, if some task cannot run its ops. `locked` is only proof of the lock.
  static FunctionPlan make(const Graph& graph, std::span<const Handle> arguments, const Outbox::Writer& locked);

  /// Whether every device that the graph names still means the member that it did.
  bool is_current() const noexcept;
  /// Whether each argument whose device an op runs on is still on the device in `argument_devices`.
  bool matches_arguments(std::span<const Handle> arguments) const noexcept;

  Id span = 0;
  std::vector<Share> shares;
  std::vector<Output> outputs;
  std::vector<std::pair<std::shared_ptr<TaskSlot>, std::shared_ptr<Member>>> members;
  std::vector<std::pair<std::uint32_t, std::shared_ptr<const DeviceState>>> argument_devices;
  /// The steps that ops were bound to while they were traced.
  std::vector<const StepState*> steps;
  std::uint64_t exhaustions = 0;
};

}  // namespace coterie::detail
