// Brief headers: the commonest messages of the data plane, packed. docs/protocol.md gives the layout.

#include <array>
#include <cstring>
#include <limits>

#include "base/byte_queue.hpp"
#include "wire/codec.hpp"

namespace coterie::detail {
namespace {

enum class Brief : std::uint8_t { value, run_of_elements, opening, batch, report, acks, returned };
enum class Carried : std::uint8_t { nothing, in_frame, in_chunks, on_loan };

/// An instruction as it travels.
struct PackedInstruction {
  std::uint64_t id, step, amount;
  std::uint32_t op, peer;
  std::uint16_t device, inputs, predecessors;
  Instruction::Kind kind;
  std::uint8_t zero;
};
static_assert(sizeof(PackedInstruction) == 40 && std::has_unique_object_representations_v<PackedInstruction>);

/// Writes into room that its caller has made.
class Packer {
 public:
  explicit Packer(std::byte* out) noexcept : next_(out) {}

  std::byte* end() const noexcept { return next_; }

  template <class T>
  void fixed(const T& value) noexcept {
    std::memcpy(next_, &value, sizeof value);
    next_ += sizeof value;
  }
  void number(std::uint64_t value) noexcept {
    for (; value >= 0x80; value >>= 7U) *next_++ = static_cast<std::byte>(value | 0x80U);
    *next_++ = static_cast<std::byte>(value);
  }
  template <class Range>
  void list(const Range& elements) noexcept {
    number(elements.size());
    for (const auto element : elements) fixed(element);
  }
  void text(const std::string& string) noexcept {
    number(string.size());
    copy_bytes(std::exchange(next_, next_ + string.size()), reinterpret_cast<const std::byte*>(string.data()),
               string.size());
  }
  void shape(const Shape& extents) noexcept {
    number(extents.rank());
    for (const std::int64_t extent : extents) number(static_cast<std::uint64_t>(extent));
  }

  void tensor(const Tensor& tensor, std::uint32_t tag, const SharedRef* loan) noexcept {
    if (!tensor) return fixed(Carried::nothing);
    const Carried large = loan != nullptr ? Carried::on_loan : Carried::in_chunks;
    fixed(tag == 0 ? Carried::in_frame : large);
    fixed(tensor.dtype());
    shape(tensor.shape());
    if (tag != 0) number(tag);
    if (loan == nullptr) return;
    for (const std::uint64_t field : {loan->region, loan->region_length, loan->offset, std::uint64_t{loan->echo_of}})
      number(field);
  }

 private:
  std::byte* next_;
};

[[noreturn]] void refuse_brief(const char* what) {
  throw Error(Code::data_loss, std::string("a malformed message: ") + what);
}

class Unpacker {
 public:
  explicit Unpacker(std::span<const std::byte> frame) noexcept : next_(frame.data()), end_(next_ + frame.size()) {}

  std::span<const std::byte> rest() const noexcept { return {next_, end_}; }

  template <class T>
  T fixed() {
    T value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }
  template <class T = std::uint64_t>
  [[gnu::always_inline]] T number() {
    const auto first = fixed<std::uint8_t>();
    return static_cast<T>(first < 0x80 ? first : long_number(first, std::numeric_limits<T>::max()));
  }
  /// A count of elements of that size, which the rest of the frame has room for.
  std::size_t count(std::size_t size) {
    const std::uint64_t elements = number();
    if (elements > rest().size() / size) refuse_brief("a list is longer than its frame");
    return elements;
  }
  template <class Numbers>
  void list(Numbers& numbers) {
    const std::size_t elements = count(sizeof(std::uint64_t));
    if constexpr (requires { numbers.reserve(elements); }) numbers.reserve(elements);
    for (std::size_t i = 0; i < elements; ++i) numbers.push_back(fixed<std::uint64_t>());
  }
  void text(std::string& string) {
    const std::size_t length = count(1);
    if (length != 0) string.append(reinterpret_cast<const char*>(take(length)), length);
  }
  DType dtype() {
    const auto code = fixed<std::uint8_t>();
    if (code >= dtype_count) refuse_brief("an unknown dtype");
    return DType{code};
  }
  void shape(Shape& extents) {
    try {
      for (std::size_t axes = count(1); axes > 0; --axes) extents.push_back(static_cast<std::int64_t>(number()));
    } catch (const Error& error) {
      if (error.code() == Code::data_loss) throw;
      refuse_brief(error.what());
    }
  }

  void tensor(std::optional<Payload>& given) {
    const auto carried = fixed<Carried>();
    if (carried == Carried::nothing) return;
    if (carried > Carried::on_loan) refuse_brief("a tensor that comes by an unknown way");
    Payload& payload = given.emplace();
    payload.dtype = dtype();
    shape(payload.shape);
    payload.length = payload.shape.elements() * size_of(payload.dtype);
    if (carried != Carried::in_frame) payload.tag = number<std::uint32_t>();
    if (carried == Carried::on_loan) payload.loan = SharedRef{number(), number(), number(), number<std::uint32_t>()};
  }

 private:
  std::uint64_t long_number(std::uint64_t first, std::uint64_t most) {
    std::uint64_t value = first & 0x7fU;
    for (unsigned shift = 7; shift < 64; shift += 7) {
      const std::uint64_t byte = fixed<std::uint8_t>();
      value |= (byte & 0x7fU) << shift;
      if (byte < 0x80 && value <= most) return value;
      if (byte < 0x80) break;
    }
    refuse_brief("a number is too large");
  }

  const std::byte* take(std::size_t bytes) {
    if (bytes > rest().size()) refuse_brief("it is too short");
    return std::exchange(next_, next_ + bytes);
  }

  const std::byte* next_;
  const std::byte* const end_;
};

/// More than any message takes beside its name and its lists.
constexpr std::size_t most_other_bytes = 1024;

/// Each gives null for a message that has no brief form.
struct BriefWriter {
  std::vector<std::byte>& room;
  std::uint32_t tag;
  const SharedRef* loan;

  Packer begin(Brief kind, std::size_t list_bytes) const {
    if (room.size() < most_other_bytes + list_bytes) room.resize(most_other_bytes + list_bytes);
    Packer out(room.data());
    out.fixed(kind);
    return out;
  }

  std::byte* operator()(const Value& value) const {
    if (value.outcome.failure) return nullptr;
    Packer out = begin(Brief::value, value.channel.name.size());
    out.fixed(value.stage);
    out.number(value.transfer);
    out.number(value.serial);
    out.number(value.channel.step);
    out.number(value.channel.source_device);
    out.number(value.channel.target_device);
    out.text(value.channel.name);
    out.tensor(value.outcome.tensor, tag, loan);
    return out.end();
  }

  std::byte* operator()(const Piece& piece) const {
    Packer out = begin(piece.opening ? Brief::opening : Brief::run_of_elements, 0);
    out.fixed(piece.group);
    out.number(piece.turn.step);
    out.number(piece.turn.number);
    out.number(piece.index);
    if (piece.opening) {
      const CollectiveSpec& spec = piece.spec;
      out.fixed(spec.kind);
      out.fixed(spec.reduce);
      out.number((piece.joiners ? 2 : 0) + (spec.has_tensor ? 1 : 0));
      out.fixed(spec.dtype);
      out.number(static_cast<std::uint32_t>(spec.root));
      out.shape(spec.shape);
    }
    out.tensor(piece.outcome.tensor, tag, loan);
    return out.end();
  }

  std::byte* operator()(const Batch& batch) const {
    const Program& program = batch.program;
    const std::size_t bytes = (program.instructions.size() * sizeof(PackedInstruction)) +
                              ((program.operands.size() + batch.releases.size()) * sizeof(Id));
    constexpr std::size_t largest = 128U << 10U;  // since the room is kept
    if (!batch.parts.empty() || !program.attributes.empty() || bytes > largest) return nullptr;
    Packer out = begin(Brief::batch, bytes);
    out.number(program.instructions.size());
    for (const Instruction& one : program.instructions) {
      if (one.attributes != 0) return nullptr;
      out.fixed(PackedInstruction{one.id, one.step, one.amount, one.op, one.peer, one.device, one.inputs,
                                  one.predecessors, one.kind, 0});
    }
    out.list(program.operands);
    out.list(batch.releases);
    return out.end();
  }

  std::byte* operator()(const Report& report) const {
    if (!report.failures.empty() || !report.cuts.empty()) return nullptr;
    Packer out = begin(Brief::report, report.barriers.size() * sizeof(Id));
    out.number(report.ended);
    out.number(static_cast<std::uint64_t>(report.drained));
    out.list(report.barriers);
    return out.end();
  }

  std::byte* operator()(const Acks& acks) const {
    if (!acks.pulled.empty() || acks.ack_now) return nullptr;
    Packer out = begin(Brief::acks, acks.taken.size() * sizeof(Id));
    out.list(acks.taken);
    return out.end();
  }

  std::byte* operator()(const LoanNotes& notes) const {
    if (!notes.wanted.empty() || !notes.mapped.empty() || !notes.forgotten.empty()) return nullptr;
    Packer out = begin(Brief::returned, notes.returned.size() * sizeof(Id));
    out.list(notes.returned);
    return out.end();
  }

  std::byte* operator()(const auto& /*rare*/) const { return nullptr; }
};

void unpack_value(Unpacker& in, Value& value, std::optional<Payload>& payload) {
  value.stage = in.fixed<Value::Stage>();
  if (value.stage > Value::Stage::filled || value.stage == Value::Stage::announced)
    refuse_brief("a value at an unknown stage");
  value.transfer = in.number();
  value.serial = in.number();
  value.channel.step = in.number();
  value.channel.source_device = in.number<std::uint16_t>();
  value.channel.target_device = in.number<std::uint16_t>();
  in.text(value.channel.name);
  in.tensor(payload);
}

void unpack_piece(Unpacker& in, Piece& piece, bool opening, std::optional<Payload>& payload) {
  piece.group = in.fixed<std::uint64_t>();
  piece.turn = {in.number(), in.number()};
  piece.index = in.number<std::uint32_t>();
  piece.opening = opening;
  if (opening) {
    CollectiveSpec& spec = piece.spec;
    spec.kind = in.fixed<CollectiveSpec::Kind>();
    if (spec.kind > CollectiveSpec::Kind::all_to_all) refuse_brief("an unknown collective");
    spec.reduce = in.fixed<std::uint8_t>();
    const std::uint64_t flags = in.number();
    piece.joiners = (flags & 2U) != 0;
    spec.has_tensor = (flags & 1U) != 0;
    spec.dtype = in.dtype();
    spec.root = static_cast<std::int32_t>(in.number<std::uint32_t>());
    in.shape(spec.shape);
  }
  in.tensor(payload);
}

void unpack_batch(Unpacker& in, Batch& batch) {
  Program& program = batch.program;
  std::size_t operands = 0;
  const std::size_t instructions = in.count(sizeof(PackedInstruction));
  program.instructions.reserve(instructions);
  for (std::size_t i = 0; i < instructions; ++i) {
    const auto one = in.fixed<PackedInstruction>();
    if (one.kind > Instruction::Kind::end_step) refuse_brief("an unknown instruction");
    program.instructions.push_back(
        {one.kind, one.device, one.inputs, one.predecessors, 0, one.op, one.peer, one.id, one.step, one.amount});
    operands += std::size_t{one.inputs} + one.predecessors;
  }
  in.list(program.operands);
  if (operands != program.operands.size()) refuse_brief("a program's instructions do not add up to its operands");
  in.list(batch.releases);
}

template <class Message, class Fill>
Codec::Decoded unpack_as(Unpacker& in, Fill fill) {
  Codec::Decoded decoded{DataMessage(std::in_place_type<Message>)};
  fill(*std::get_if<Message>(&decoded.message), decoded.payload);
  decoded.rest = in.rest();
  return decoded;
}

}  // namespace

std::span<const std::byte> Codec::pack(const DataMessage& message, std::uint32_t tag, const SharedRef* loan) {
  const std::byte* end = std::visit(BriefWriter{packed_, tag, loan}, message);
  return end != nullptr ? std::span<const std::byte>(packed_.data(), end) : std::span<const std::byte>();
}

Codec::Decoded Codec::unpack(std::span<const std::byte> frame) {
  Unpacker in(frame);
  const auto kind = in.fixed<Brief>();
  switch (kind) {
    case Brief::value:
      return unpack_as<Value>(in, [&](Value& value, auto& payload) { unpack_value(in, value, payload); });
    case Brief::run_of_elements:
    case Brief::opening:
      return unpack_as<Piece>(
          in, [&](Piece& piece, auto& payload) { unpack_piece(in, piece, kind == Brief::opening, payload); });
    case Brief::batch:
      return unpack_as<Batch>(in, [&](Batch& batch, auto& /*payload*/) { unpack_batch(in, batch); });
    case Brief::report:
      return unpack_as<Report>(in, [&](Report& report, auto& /*payload*/) {
        report.ended = in.number();
        report.drained = static_cast<std::int64_t>(in.number());
        in.list(report.barriers);
      });
    case Brief::acks:
      return unpack_as<Acks>(in, [&](Acks& acks, auto& /*payload*/) { in.list(acks.taken); });
    case Brief::returned:
      return unpack_as<LoanNotes>(in, [&](LoanNotes& notes, auto& /*payload*/) { in.list(notes.returned); });
  }
  refuse_brief("an unknown kind");
}

}  // namespace coterie::detail
