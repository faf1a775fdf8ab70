#pragma once

// The data plane's messages, as plain structs. schemas/data.capnp is their form on the wire.

#include <coterie/base/recycler.hpp>
#include <coterie/base/small_vector.hpp>
#include <coterie/cluster/step_id.hpp>
#include <coterie/tensor/attribute.hpp>
#include <coterie/tensor/tensor.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "cluster/view.hpp"
#include "wire/collective_messages.hpp"

namespace coterie::detail {

/// The client's name for a result. One counter names results, transfers and barriers, and zero names nothing.
using Id = std::uint64_t;

struct Instruction {
  enum class Kind : std::uint8_t {
    run,         // op number `op`, whose outputs are named `id`, `id + 1`...
    send,        // the operand, to `peer` as transfer `id`; only how it ended, if it is no input
    receive,     // transfer `id` from `peer`, and name it `id`
    barrier,     // report `id` once everything before has ended
    reset,       // forget the link to `peer`, whose next generation is `amount`; the attribute says why
    call,        // the part named `amount`, with its ids counted from `id`
    drain_step,  // report `id` once the ops of `step` have ended
    end_step,    // the same, after emptying its container and ending its rendezvous
  };

  Kind kind = Kind::run;
  std::uint16_t device = 0;
  // The instruction takes this many of its batch's operands, first inputs and then mere predecessors, and attributes.
  std::uint16_t inputs = 0;
  std::uint16_t predecessors = 0;
  std::uint16_t attributes = 0;
  std::uint32_t op = 0;
  MemberId peer = 0;
  Id id = 0;
  StepId step = 0;
  /// For a `receive` from the client, the tensor's size. For a `send`, the step under which it is traced. Ops with the
  /// same non-zero number take turns.
  std::uint64_t amount = 0;
};

inline Instruction send_instruction(MemberId peer, Id transfer, bool with_tensor, StepId step = 0) {
  return {.kind = Instruction::Kind::send,
          .inputs = static_cast<std::uint16_t>(with_tensor),
          .predecessors = static_cast<std::uint16_t>(!with_tensor),
          .peer = peer,
          .id = transfer,
          .amount = step};
}

/// About how many bytes an attribute takes on the wire.
inline std::size_t weight_of(const Attribute& attribute) {
  const auto of_value = [](const auto& value) -> std::size_t {
    if constexpr (requires { value.size(); }) return value.size() * sizeof value[0];
    return 0;
  };
  return 48 + attribute.name.size() + std::visit(of_value, attribute.value);
}

struct Program {
  List<Instruction> instructions{};
  List<Id> operands{};
  std::vector<Attribute> attributes{};
};

/// One task's share of a traced function: ops and transfers, whose ids are below `span` and count from the call's.
/// The operands from `span` on are the call's own.
struct Part {
  static constexpr Id longest_span = 1U << 20U;

  Id id = 0;
  Id span = 0;
  Program program{};
  /// The results that the client gets a name for.
  std::vector<Id> exports{};
};

inline std::size_t weight_of(const Part& part) {
  std::size_t weight = (part.program.instructions.size() * sizeof(Instruction)) +
                       ((part.program.operands.size() + part.exports.size()) * sizeof(Id));
  for (const Attribute& attribute : part.program.attributes) weight += weight_of(attribute);
  return weight;
}

/// Client to task. The parts count as coming before the program and the releases, of results or of parts, after it,
/// so a release never overtakes a use.
struct Batch {
  std::vector<std::shared_ptr<const Part>> parts{};
  Program program{};
  List<Id> releases{};
};

/// A rendezvous channel, less the two members, which the link implies.
struct Channel {
  StepId step = 0;
  std::uint16_t target_device = 0;
  std::string name{};
  std::uint16_t source_device = 0;

  friend auto operator<=>(const Channel&, const Channel&) = default;
};

/// Any task to any other: one value of a transfer or of a named channel.
struct Value {
  enum class Stage : std::uint8_t {
    whole,
    offered,    // the tensor stays with its sender until it is pulled
    announced,  // the tensor is on its way; only a receiving link makes these, to keep a channel's order
    filled,     // the tensor of a value that was offered or announced
  };

  Stage stage = Stage::whole;
  /// The transfer's id, or zero on a named channel.
  Id transfer = 0;
  /// Counts the values on all named channels from one member to another.
  std::uint64_t serial = 0;
  Channel channel{};
  Outcome outcome{};
};

/// Receiver to sender, about values on named channels.
struct Acks {
  List<std::uint64_t> taken{};
  std::vector<std::uint64_t> pulled{};
  /// The other way round: a send is waiting for room, so do not sit on the next claims.
  bool ack_now = false;
};

/// Task to client.
struct Report {
  /// A link between two workers that broke, or could not be made.
  struct Cut {
    MemberId peer = 0;
    std::uint64_t generation = 0;
    std::string reason{};
  };

  /// Instructions that have ended, since the session began.
  std::uint64_t ended = 0;
  /// Bytes received from the client since then, less those that only unfinished ops still hold.
  std::int64_t drained = 0;
  std::vector<FailurePtr> failures{};
  std::vector<Id> barriers{};
  std::vector<Cut> cuts{};
};

/// Task to client, and from there to every task.
struct Abort {
  StepId step = 0;
  FailurePtr failure{};
};

/// Client to every task. It overtakes the step's queued instructions.
struct Cancel {
  StepId step = 0;
};

/// Its origin is no op's and no member's, so it is never reported: whoever cancelled knows.
inline FailurePtr cancellation_of(StepId step, const std::string& task) {
  return make_failure(Error(Code::cancelled, "step " + std::to_string(step) + " was cancelled", task),
                      (Id{1} << 62U) | step);
}

/// Between the two ends of a link in shared memory, about the tensors that cross it by reference.
struct LoanNotes {
  using Numbers = SmallVector<std::uint64_t, 2>;

  // By the tensor's tag: the borrower has dropped it, or could not map it and wants its bytes.
  Numbers returned{};
  Numbers wanted{};
  // By the region's number: the borrower has mapped it, or the lender has no more use for it.
  Numbers mapped{};
  Numbers forgotten{};
};

/// The last message on a link that is closed on purpose.
struct Goodbye {
  FailurePtr failure{};
};

using DataMessage = std::variant<Batch, Value, Acks, Report, Abort, Cancel, Goodbye, Piece, CollectiveAbort, LoanNotes>;

/// Null for a kind of message that never has a tensor.
template <class Message>
auto* outcome_of(Message& message) noexcept {
  auto* value = std::get_if<Value>(&message);
  auto* piece = std::get_if<Piece>(&message);
  if (value != nullptr) return &value->outcome;
  return piece != nullptr ? &piece->outcome : nullptr;
}

inline std::size_t tensor_bytes(const DataMessage& message) noexcept {
  const Outcome* outcome = outcome_of(message);
  return outcome != nullptr ? outcome->tensor.size_bytes() : 0;
}

/// Takes messages for other members, or for this one. It never calls back from inside `send`.
class MessageSink {
 public:
  virtual void send(MemberId to, DataMessage&& message) = 0;

 protected:
  ~MessageSink() = default;
};

}  // namespace coterie::detail
