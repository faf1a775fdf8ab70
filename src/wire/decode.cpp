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

[[noreturn]] void malformed(const std::string& what) { throw Error(Code::data_loss, "a malformed message: " + what); }

FailurePtr read_failure(wire::Error::Reader from) { return make_failure(read_error(from), from.getOrigin()); }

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

Program read_program(wire::Program::Reader from) {
  Program program{.operands = read_numbers<Id, List<Id>>(from.getOperands())};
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
  Batch batch{.program = read_program(from.getProgram()), .releases = read_numbers<Id, List<Id>>(from.getReleases())};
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
    payload.loan = SharedRef{loan.getRegion(), loan.getRegionLength(), loan.getOffset(), loan.getEchoOf()};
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
    const CollectiveSpec::Kind kind{from.getKind()};
    if (kind > CollectiveSpec::Kind::all_to_all) malformed("an unknown collective");
    piece.spec = {kind,           from.getReduce(),           from.getHasTensor(), read_dtype(from.getDtype()),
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

CollectiveAbort read_halt(wire::Halt::Reader from) {
  CollectiveAbort halt{
      from.getGroup(), read_failure(from.getFailure()), {from.getFrom().getStep(), from.getFrom().getNumber()}};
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
      const auto acks = from.getClaims();
      return {Acks{read_numbers<Id, List<Id>>(acks.getTaken()), read_numbers<std::uint64_t>(acks.getPulled()),
                   acks.getHurry()}};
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

}  // namespace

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
