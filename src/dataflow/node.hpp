#pragma once

#include <coterie/base/intrusive_list.hpp>

#include <cstdint>
#include <memory>

#include "dataflow/compiled_part.hpp"
#include "dataflow/handle_table.hpp"
#include "dataflow/launch.hpp"

namespace coterie::detail {

struct StepRun;

/// An instruction that has not ended.
struct Node {
  Instruction instruction;
  SmallVector<Slot*, 3> operands;
  SmallVector<Slot*, 1> outputs;
  SharedAttributes attributes;
  /// If set, these run in place of `instruction.op`. `attributes.owner` keeps them alive.
  const FusedOps* fused_ops = nullptr;
  /// The number of operands that are not ready, plus one while an earlier op of its turn has not ended.
  std::uint32_t missing = 0;
  /// Set for a send whose receiver has given up, and for an op that is being abandoned.
  bool voided = false;
  /// Whether it had arrived when the task began to drain.
  bool before_drain = false;
  /// Where a collective is. Before and after the engine, a tensor may be on its way from or to a user's device.
  enum class Stage : std::uint8_t { before_engine, in_engine, after_engine };
  Stage stage = Stage::before_engine;
  /// The `View::updates` when the instruction arrived.
  std::uint64_t updates = 0;
  StepRun* step = nullptr;
  std::unique_ptr<Scope> coroutine;
  /// Set for an `invoke`.
  std::shared_ptr<CallState> call;
  /// See `shared_turn_bit`.
  std::shared_ptr<void> shared_turn;
  Instant arrived;
  /// When a collective entered the engine, if that was observed.
  Instant started;

  ListHook<Node> in_session;
  ListHook<Node> in_step;
  ListHook<Node> in_turn_queue;
  Node* next_ready = nullptr;
};

/// A step that this task has heard of, and that has not ended here.
struct StepRun {
  std::shared_ptr<StepScope> scope;
  IntrusiveList<Node, &Node::in_step> nodes{};
  FailurePtr cancellation{};
};

}  // namespace coterie::detail
