#include "wire/codec.hpp"

#include <bit>
#include <cstring>

#include <fmt/format.h>

#include "wire/wire.hpp"

#include <capnp/message.h>
#include <capnp/serialize.h>
#include <data.capnp.h>

namespace coterie::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors and frame prefixes travel as they lie in memory");

unsigned count(const auto& list) { return static_cast<unsigned>(list.size()); }

void write_failure(wire::Error::Builder to, const FailurePtr& failure) {
  write_error(to, failure->error, failure->origin);
}
struct AttributeWriter {
  wire::Attribute::Builder to;

  void operator()(bool value) { to.setBoolean(value); }
  void operator()(std::int64_t value) { to.setInteger(value); }
  void operator()(std::uint64_t value) { to.setLarge(value); }
  void operator()(double value) { to.setReal(value); }
  void operator()(const std::string& value) { to.setString(to_wire(value)); }
  void operator()(DType value) { to.setDtype(static_cast<std::uint8_t>(value)); }
  void operator()(const std::vector<std::int64_t>& value) { to.setIntegers(to_wire(value)); }
  void operator()(const std::vector<double>& value) { to.setReals(to_wire(value)); }
};

void write_program(wire::Program::Builder to, const Program& program) {
  auto instructions = to.initInstructions(count(program.instructions));
  for (unsigned i = 0; i < instructions.size(); ++i) {
    const Instruction& from = program.instructions[i];
    auto instruction = instructions[i];
    instruction.setKind(static_cast<std::uint8_t>(from.kind));
    instruction.setId(from.id);
    instruction.setStep(from.step);
    instruction.setAmount(from.amount);
    instruction.setOp(from.op);
    instruction.setPeer(from.peer);
    instruction.setDevice(from.device);
    instruction.setInputs(from.inputs);
    instruction.setPredecessors(from.predecessors);
    instruction.setAttributes(from.attributes);
  }
  to.setOperands(to_wire(program.operands));
  if (program.attributes.empty()) return;
  auto attributes = to.initAttributes(count(program.attributes));
  for (unsigned i = 0; i < attributes.size(); ++i) {
    attributes[i].setName(to_wire(program.attributes[i].name));
    std::visit(AttributeWriter{attributes[i]}, program.attributes[i].value);
  }
}

struct MessageWriter {
  wire::Message::Builder root;
  std::uint32_t tag;
  const SharedRef* loan;

  void operator()(const Batch& batch) {
    auto to = root.initBatch();
    write_program(to.initProgram(), batch.program);
    to.setReleases(to_wire(batch.releases));
    if (batch.parts.empty()) return;
    auto parts = to.initParts(count(batch.parts));
    for (unsigned i = 0; i < parts.size(); ++i) {
      parts[i].setId(batch.parts[i]->id);
      parts[i].setSpan(batch.parts[i]->span);
      parts[i].setExports(to_wire(batch.parts[i]->exports));
      write_program(parts[i].initProgram(), batch.parts[i]->program);
    }
  }

  void operator()(const Value& value) {
    auto to = root.initValue();
    to.setStage(static_cast<std::uint8_t>(value.stage));
    to.setTransfer(value.transfer);
    to.setSerial(value.serial);
    to.setStep(value.channel.step);
    to.setSourceDevice(value.channel.source_device);
    to.setTargetDevice(value.channel.target_device);
    if (!value.channel.name.empty()) to.setName(to_wire(value.channel.name));
    if (value.outcome.failure) {
      write_failure(to.initFailure(), value.outcome.failure);
    } else if (const Tensor& tensor = value.outcome.tensor) {
      write_payload(to.initPayload(), tensor);
    }
  }

  void write_payload(wire::Payload::Builder to, const Tensor& tensor) const {
    to.setDtype(static_cast<std::uint8_t>(tensor.dtype()));
    to.setShape(kj::arrayPtr(tensor.shape().begin(), tensor.shape().end()));
    to.setLength(tensor.size_bytes());
    to.setTag(tag);
    if (loan == nullptr) return;
    auto lent = to.initLoan();
    lent.setRegion(loan->region);
    lent.setRegionLength(loan->region_length);
    lent.setOffset(loan->offset);
    lent.setEchoOf(loan->echo_of);
  }

  void operator()(const LoanNotes& notes) {
    auto to = root.initLoanNotes();
    const auto list = [](const LoanNotes::Numbers& numbers) { return kj::arrayPtr(numbers.begin(), numbers.end()); };
    to.setReturned(list(notes.returned));
    if (!notes.wanted.empty()) to.setWanted(list(notes.wanted));
    if (!notes.mapped.empty()) to.setMapped(list(notes.mapped));
    if (!notes.forgotten.empty()) to.setForgotten(list(notes.forgotten));
  }

  void operator()(const Piece& piece) {
    auto to = root.initPiece();
    to.setGroup(piece.group);
    to.setStep(piece.turn.step);
    to.setTurn(piece.turn.number);
    to.setIndex(piece.index);
    if (piece.outcome.tensor) write_payload(to.initPayload(), piece.outcome.tensor);
    if (!piece.opening) return;
    const CollectiveSpec& spec = piece.spec;
    to.setOpening(true);
    to.setJoiners(piece.joiners);
    to.setKind(static_cast<std::uint8_t>(spec.kind));
    to.setReduce(spec.reduce);
    to.setDtype(static_cast<std::uint8_t>(spec.dtype));
    to.setHasTensor(spec.has_tensor);
    to.setRoot(spec.root);
    to.setShape(kj::arrayPtr(spec.shape.begin(), spec.shape.end()));
  }

  void operator()(const CollectiveAbort& halt) {
    const auto write_turn = [](wire::Halt::Turn::Builder to, CollectiveId turn) {
      to.setStep(turn.step);
      to.setNumber(turn.number);
    };
    auto to = root.initHalt();
    to.setGroup(halt.group);
    write_failure(to.initFailure(), halt.failure);
    write_turn(to.initFrom(), halt.from);
    auto running = to.initRunning(count(halt.running));
    for (unsigned i = 0; i < running.size(); ++i) write_turn(running[i], halt.running[i]);
  }

  void operator()(const Acks& acks) {
    auto to = root.initClaims();
    to.setTaken(to_wire(acks.taken));
    to.setPulled(to_wire(acks.pulled));
    to.setHurry(acks.ack_now);
  }

  void operator()(const Report& report) {
    auto to = root.initReport();
    to.setEnded(report.ended);
    to.setDrained(report.drained);
    to.setBarriers(to_wire(report.barriers));
    auto failures = to.initFailures(count(report.failures));
    for (unsigned i = 0; i < failures.size(); ++i) write_failure(failures[i], report.failures[i]);
    auto cuts = to.initCuts(count(report.cuts));
    for (unsigned i = 0; i < cuts.size(); ++i) {
      cuts[i].setPeer(report.cuts[i].peer);
      cuts[i].setGeneration(report.cuts[i].generation);
      cuts[i].setReason(to_wire(report.cuts[i].reason));
    }
  }

  void operator()(const Abort& abort) {
    auto to = root.initAbort();
    to.setStep(abort.step);
    write_failure(to.initFailure(), abort.failure);
  }

  void operator()(const Cancel& cancel) { root.setCancel(cancel.step); }

  void operator()(const Goodbye& goodbye) { write_failure(root.initGoodbye(), goodbye.failure); }
};

void append_raw(std::vector<std::byte>& out, const void* data, std::size_t size) {
  const auto* bytes = static_cast<const std::byte*>(data);
  out.insert(out.end(), bytes, bytes + size);
}

}  // namespace

void Codec::encode(const DataMessage& message, std::uint32_t tag, std::vector<std::byte>& out, const SharedRef* loan) {
  // Room for a full batch of plain ops, on a link that carries batches. The builder zeroes what it used.
  const std::size_t words = std::holds_alternative<Batch>(message) ? 4096 : 128;
  if (building_.size() < words) building_.resize(words);
  capnp::MallocMessageBuilder builder(kj::arrayPtr(reinterpret_cast<capnp::word*>(building_.data()), building_.size()));
  std::visit(MessageWriter{builder.initRoot<wire::Message>(), tag, loan}, message);

  const auto segments = builder.getSegmentsForOutput();
  if (segments.size() == 1) {
    const std::array<std::uint32_t, 2> table{0, count(segments[0])};
    append_raw(out, table.data(), sizeof table);
    append_raw(out, segments[0].begin(), segments[0].asBytes().size());
  } else {
    const auto flat = capnp::messageToFlatArray(segments);
    append_raw(out, flat.begin(), flat.asBytes().size());
  }
}

}  // namespace coterie::detail
