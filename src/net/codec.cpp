#include <coterie/net/codec.hpp>

#include <bit>
#include <cstring>

#include <fmt/format.h>

#include "net/wire.hpp"

#include <capnp/message.h>
#include <capnp/serialize.h>
#include <data.capnp.h>

namespace coterie::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors and frame prefixes travel as they lie in memory");

unsigned count(const auto& list) { return static_cast<unsigned>(list.size()); }

[[noreturn]] void malformed(const std::string& what) { throw Error(Code::data_loss, "a malformed message: " + what); }

void write_failure(wire::Error::Builder to, const FailurePtr& failure) {
  write_error(to, failure->error, failure->origin);
}
FailurePtr read_failure(wire::Error::Reader from) { return make_failure(read_error(from), from.getOrigin()); }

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

AttributeValue read_attribute_value(wire::Attribute::Reader from) {
  switch (from.which()) {
    case wire::Attribute::BOOLEAN:
      return from.getBoolean();
    case wire::Attribute::INTEGER:
      return from.getInteger();
    case wire::Attribute::LARGE:
      return from.getLarge();
    case wire::Attribute::REAL:
      return from.getReal();
    case wire::Attribute::STRING:
      return from_wire(from.getString());
    case wire::Attribute::DTYPE:
      return DType{from.getDtype()};  // checked when a kernel reads it
    case wire::Attribute::INTEGERS:
      return read_numbers<std::int64_t>(from.getIntegers());
    case wire::Attribute::REALS:
      return read_numbers<double>(from.getReals());
  }
  malformed("an attribute of an unknown kind");
}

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
  const Loan* loan;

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
    const Intent& intent = piece.intent;
    to.setOpening(true);
    to.setJoiners(piece.joiners);
    to.setKind(static_cast<std::uint8_t>(intent.kind));
    to.setReduce(intent.reduce);
    to.setDtype(static_cast<std::uint8_t>(intent.dtype));
    to.setHasTensor(intent.has_tensor);
    to.setRoot(intent.root);
    to.setShape(kj::arrayPtr(intent.shape.begin(), intent.shape.end()));
  }

  void operator()(const Halt& halt) {
    const auto write_turn = [](wire::Halt::Turn::Builder to, Turn turn) {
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

  void operator()(const Claims& claims) {
    auto to = root.initClaims();
    to.setTaken(to_wire(claims.taken));
    to.setPulled(to_wire(claims.pulled));
    to.setHurry(claims.hurry);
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

Program read_program(wire::Program::Reader from) {
  Program program{.operands = read_numbers<Id>(from.getOperands())};
  std::size_t operands = 0;
  std::size_t attributes = 0;
  program.instructions.reserve(from.getInstructions().size());
  for (const auto instruction : from.getInstructions()) {
    if (instruction.getKind() > static_cast<std::uint8_t>(Instruction::Kind::end_step))
      malformed("an unknown instruction");
    const Instruction& read = program.instructions.emplace_back(Instruction{
        .kind = Instruction::Kind{instruction.getKind()},
        .device = instruction.getDevice(),
        .inputs = instruction.getInputs(),
        .predecessors = instruction.getPredecessors(),
        .attributes = instruction.getAttributes(),
        .op = instruction.getOp(),
        .peer = instruction.getPeer(),
        .id = instruction.getId(),
        .step = instruction.getStep(),
        .amount = instruction.getAmount(),
    });
    operands += std::size_t{read.inputs} + read.predecessors;
    attributes += read.attributes;
  }
  if (operands != program.operands.size() || attributes != from.getAttributes().size()) {
    malformed("a program's instructions do not add up to its operands and attributes");
  }
  program.attributes.reserve(attributes);
  for (const auto attribute : from.getAttributes()) {
    program.attributes.push_back({from_wire(attribute.getName()), read_attribute_value(attribute)});
  }
  return program;
}

Batch read_batch(wire::Batch::Reader from) {
  Batch batch{.program = read_program(from.getProgram()), .releases = read_numbers<Id>(from.getReleases())};
  for (const auto part : from.getParts()) {
    batch.parts.push_back(std::make_shared<const Part>(
        Part{part.getId(), part.getSpan(), read_program(part.getProgram()), read_numbers<Id>(part.getExports())}));
  }
  return batch;
}

DType read_dtype(std::uint8_t number) {
  if (number >= dtype_count) malformed(fmt::format("{} is no dtype", number));
  return DType{number};
}

Shape read_shape(capnp::List<std::int64_t>::Reader from) {
  Shape shape;
  try {
    for (const std::int64_t extent : from) shape.push_back(extent);
  } catch (const Error& error) {
    malformed(error.message());
  }
  return shape;
}

Payload read_payload(wire::Payload::Reader from) {
  Payload payload{read_dtype(from.getDtype()), read_shape(from.getShape()), from.getLength(), from.getTag()};
  if (from.hasLoan()) {
    const auto loan = from.getLoan();
    payload.loan = Loan{loan.getRegion(), loan.getRegionLength(), loan.getOffset(), loan.getEchoOf()};
  }
  if (payload.length != payload.shape.elements() * size_of(payload.dtype)) {
    malformed(fmt::format("a length of {} bytes disagrees with shape {} of {}", payload.length,
                          to_string(payload.shape), to_string(payload.dtype)));
  }
  return payload;
}

Codec::Decoded read_value(wire::Value::Reader from) {
  const Value::Stage stage{from.getStage()};
  if (stage > Value::Stage::filled || stage == Value::Stage::announced) malformed("a value at an unknown stage");
  Value value{.stage = stage,
              .transfer = from.getTransfer(),
              .serial = from.getSerial(),
              .channel = {.step = from.getStep(),
                          .target_device = from.getTargetDevice(),
                          .name = from_wire(from.getName()),
                          .source_device = from.getSourceDevice()}};
  if (from.isFailure()) value.outcome.failure = read_failure(from.getFailure());
  if (!from.isPayload()) return {std::move(value)};
  return {std::move(value), read_payload(from.getPayload())};
}

Codec::Decoded read_piece(wire::Piece::Reader from) {
  Piece piece{.group = from.getGroup(),
              .turn = {from.getStep(), from.getTurn()},
              .opening = from.getOpening(),
              .joiners = from.getJoiners(),
              .index = from.getIndex()};
  if (piece.opening) {
    const Intent::Kind kind{from.getKind()};
    if (kind > Intent::Kind::all_to_all) malformed("an unknown collective");
    piece.intent = {kind,           from.getReduce(),           from.getHasTensor(), read_dtype(from.getDtype()),
                    from.getRoot(), read_shape(from.getShape())};
  }
  if (!from.hasPayload()) return {std::move(piece)};
  return {std::move(piece), read_payload(from.getPayload())};
}

LoanNotes read_loan_notes(wire::LoanNotes::Reader from) {
  const auto list = [](capnp::List<std::uint64_t>::Reader numbers) {
    LoanNotes::Numbers read;
    for (const std::uint64_t number : numbers) read.push_back(number);
    return read;
  };
  return {list(from.getReturned()), list(from.getWanted()), list(from.getMapped()), list(from.getForgotten())};
}

Halt read_halt(wire::Halt::Reader from) {
  Halt halt{from.getGroup(), read_failure(from.getFailure()), {from.getFrom().getStep(), from.getFrom().getNumber()}};
  for (const auto turn : from.getRunning()) halt.running.push_back({turn.getStep(), turn.getNumber()});
  return halt;
}

Report read_report(wire::Report::Reader from) {
  Report report{
      .ended = from.getEnded(), .drained = from.getDrained(), .barriers = read_numbers<Id>(from.getBarriers())};
  for (const auto failure : from.getFailures()) report.failures.push_back(read_failure(failure));
  for (const auto cut : from.getCuts()) {
    report.cuts.push_back({cut.getPeer(), cut.getGeneration(), from_wire(cut.getReason()).substr(0, longest_text)});
  }
  return report;
}

Codec::Decoded read_message(wire::Message::Reader from) {
  switch (from.which()) {
    case wire::Message::BATCH:
      return {read_batch(from.getBatch())};
    case wire::Message::VALUE:
      return read_value(from.getValue());
    case wire::Message::CLAIMS: {
      const auto claims = from.getClaims();
      return {Claims{read_numbers<std::uint64_t>(claims.getTaken()), read_numbers<std::uint64_t>(claims.getPulled()),
                     claims.getHurry()}};
    }
    case wire::Message::REPORT:
      return {read_report(from.getReport())};
    case wire::Message::ABORT:
      return {Abort{from.getAbort().getStep(), read_failure(from.getAbort().getFailure())}};
    case wire::Message::CANCEL:
      return {Cancel{from.getCancel()}};
    case wire::Message::PIECE:
      return read_piece(from.getPiece());
    case wire::Message::HALT:
      return {read_halt(from.getHalt())};
    case wire::Message::LOAN_NOTES:
      return {read_loan_notes(from.getLoanNotes())};
    case wire::Message::GOODBYE:
      return {Goodbye{read_failure(from.getGoodbye())}};
  }
  malformed("an unknown kind");
}

void append_raw(std::vector<std::byte>& out, const void* data, std::size_t size) {
  const auto* bytes = static_cast<const std::byte*>(data);
  out.insert(out.end(), bytes, bytes + size);
}

}  // namespace

void Codec::encode(const DataMessage& message, std::uint32_t tag, std::vector<std::byte>& out, const Loan* loan) {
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

Codec::Decoded Codec::decode(std::span<const std::byte> frame) {
  const std::size_t words = frame.size() / sizeof(capnp::word);
  const void* start = frame.data();
  if (words < 2) malformed("it is too short");
  if (reinterpret_cast<std::uintptr_t>(start) % alignof(capnp::word) != 0) {
    if (aligned_.size() < words) aligned_.resize(words);
    start = std::memcpy(aligned_.data(), start, words * sizeof(capnp::word));
  }
  const auto* first = static_cast<const capnp::word*>(start);
  try {
    // Each word is read a few times at most, so pointers that share their target cannot blow a small frame up.
    capnp::ReaderOptions options;
    options.traversalLimitInWords = 8 * words;
    capnp::FlatArrayMessageReader reader(kj::arrayPtr(first, words), options);
    Decoded decoded = read_message(reader.getRoot<wire::Message>());
    decoded.rest = frame.subspan(static_cast<std::size_t>(reader.getEnd() - first) * sizeof(capnp::word));
    return decoded;
  } catch (const kj::Exception& exception) {
    malformed(exception.getDescription().cStr());
  }
}

}  // namespace coterie::detail
