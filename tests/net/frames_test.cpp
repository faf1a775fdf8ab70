#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>

#include "link/frame_reader.hpp"
#include "link/frame_writer.hpp"
#include "link/round_frame.hpp"
#include "support/catch.hpp"

namespace {

using namespace co::detail;
using Bytes = std::vector<std::byte>;

co::Tensor numbered(std::size_t count, int first = 0) {
  co::Tensor tensor = co::Tensor::empty(co::DType::i32, {count});
  std::iota(tensor.mutable_values<int>().data(), tensor.mutable_values<int>().data() + count, first);
  return tensor;
}

Value transfer(Id id, co::Tensor tensor) { return {.transfer = id, .outcome = {std::move(tensor)}}; }

/// Takes at most `step()` bytes at a time, as a socket might.
Bytes drain(FrameWriter& writer, const std::function<std::size_t()>& step = [] { return SIZE_MAX; }) {
  Bytes wire;
  while (!writer.empty()) {
    const std::size_t before = wire.size();
    const std::size_t most = step();
    writer.write_next([&](auto headers, auto chunk) {
      for (const auto piece : {headers, chunk}) {
        const auto taken = piece.first(std::min(piece.size(), most - (wire.size() - before)));
        wire.resize(wire.size() + taken.size());
        if (!taken.empty()) std::memcpy(&wire[wire.size() - taken.size()], taken.data(), taken.size());
      }
      return wire.size() - before;
    });
  }
  return wire;
}

Bytes wire_of(const std::vector<DataMessage>& messages) {
  FrameWriter writer;
  for (const DataMessage& message : messages) writer.add_message(message);
  return drain(writer);
}

class Receiver final : public FrameReader::Sink {
 public:
  explicit Receiver(std::size_t budget = 0) : allocator(std::make_shared<Allocator>(budget)) {
    reader.allocate_from(allocator);
  }

  void feed(std::span<const std::byte> wire, const std::function<std::size_t()>& step = [] { return SIZE_MAX; }) {
    while (!wire.empty()) {
      const std::size_t most = std::min(wire.size(), step());
      if (in_place) {
        reader.feed(std::exchange(wire, wire.subspan(most)).first(most), *this);
        continue;
      }
      std::size_t put = 0;
      for (const auto room : reader.room()) {
        const std::size_t count = std::min(room.size(), most - put);
        if (count != 0) std::memcpy(room.data(), &wire[put], count);
        put += count;
      }
      if (put == 0) FAIL("the reader has no room");
      reader.commit(put, *this);
      wire = wire.subspan(put);
    }
  }
  const Value& value(std::size_t place) const { return std::get<Value>(messages.at(place)); }

  void on_control(std::span<const std::byte> bytes) override {
    control.insert(control.end(), bytes.begin(), bytes.end());
  }
  void on_message(DataMessage&& message) override { messages.push_back(std::move(keep(message))); }

  std::shared_ptr<Allocator> allocator;
  /// Whether the reader is shown the bytes, as by a ring, or given them, as by a socket.
  bool in_place = false;
  FrameReader reader;
  Bytes control;
  std::vector<DataMessage> messages;
};

/// One of each kind, with no field left at its default.
std::vector<DataMessage> every_kind() {
  const FailurePtr failure = make_failure(co::Error(co::Code::not_found, "why", "where", "what"), 5);
  return {
      Batch{.program = {.instructions = {{.kind = Instruction::Kind::reset,
                                          .device = 1,
                                          .inputs = 2,
                                          .predecessors = 1,
                                          .attributes = 5,
                                          .op = 4,
                                          .peer = 5,
                                          .id = 6,
                                          .amount = 7}},
                        .operands = {8, 9, 10},
                        .attributes = {co::attr("a", true), co::attr("b", "text"), co::attr("c", {1, 2}),
                                       co::attr("d", 0.5), co::attr("e", co::DType::u8)}},
            .releases = {11}},
      transfer(1, co::Tensor::of<std::uint8_t>({3}, {1, 2, 3})),  // leaves the next header unaligned
      Value{Value::Stage::offered, 0, 2, {3, 4, "name", 5}},
      Value{.transfer = 3, .outcome = {.failure = failure}},
      Acks{{1, 2}, {3}, true},
      Report{1, -2, {failure}, {3}},
      Abort{6, failure},
      Goodbye{failure},
      Value{.stage = Value::Stage::filled, .transfer = 4, .outcome = {numbered(1100)}},
  };
}

/// The largest numbers, and the kinds and fields that `every_kind` lacks.
std::vector<DataMessage> extremes() {
  constexpr std::uint64_t large = ~std::uint64_t{0};
  return {
      Batch{.program = {.instructions = {{Instruction::Kind::call, 1, 2, 1, 0, 4, 5, 6, 7, large}},
                        .operands = {8, 9, 10}},
            .releases = {11, large}},
      transfer(large, co::Tensor::of<std::uint8_t>({3}, {1, 2, 3})),
      Value{Value::Stage::offered, 0, 128, {large, 0xffff, std::string(200, 'n'), 5}},
      Round{large, {1, 2}, 300, ~0U, std::as_bytes(std::span("entries")), std::as_bytes(std::span("tail"))},
      Piece{.group = 4, .tag = ~0U, .outcome = {numbered(0)}},
      Acks{{1, large}},
      Report{.ended = 1, .drained = -2, .barriers = {3}},
      CollectiveAbort{1, make_failure(co::Error(co::Code::aborted, std::string(9000, 'x'))), {2, 3}, {{4, 5}}, 6, 7},
      Batch{.parts = {std::make_shared<const Part>(Part{1, 4, {{send_instruction(1, 2, true)}, {4}}, {3}})}},
      LoanNotes{},
      Cancel{large},
      Value{.stage = Value::Stage::filled, .transfer = 4, .outcome = {numbered(1100)}},
  };
}

Bytes leb128(std::uint64_t number) {
  Bytes bytes;
  for (; number >= 0x80; number >>= 7U) bytes.push_back(static_cast<std::byte>(number | 0x80U));
  bytes.push_back(static_cast<std::byte>(number));
  return bytes;
}

/// Replaces the first number in the first header that is `from`, and corrects the frame's length.
void overwrite(Bytes& wire, std::uint64_t from, std::uint64_t to) {
  const Bytes before = leb128(from);
  const Bytes after = leb128(to);
  const auto found = std::search(wire.begin() + sizeof(FramePrefix), wire.end(), before.begin(), before.end());
  REQUIRE((found != wire.end()));
  wire.insert(wire.erase(found, found + std::ssize(before)), after.begin(), after.end());
  wire[0] = static_cast<std::byte>(static_cast<std::size_t>(wire[0]) + after.size() - before.size());
}

/// The ids of the transfers and the serials of the other values, in the order in which their tensors were complete.
std::vector<std::uint64_t> order_of_arrival(FrameWriter& writer) {
  Receiver receiver;
  receiver.feed(drain(writer));
  std::vector<std::uint64_t> order;
  for (const DataMessage& message : receiver.messages) {
    const Value& value = std::get<Value>(message);
    if (value.outcome.tensor) order.push_back(value.transfer + value.serial);
  }
  return order;
}

void check_refused(const Bytes& wire, const std::string& why) {
  Receiver receiver;
  check_error(error_of([&] { receiver.feed(wire); }), co::Code::data_loss, why);
  CHECK(receiver.messages.empty());
  CHECK(receiver.allocator->bytes_in_use() == 0);
}

}  // namespace

TEST_CASE("every kind of message survives a split at any byte", "[frames]") {
  const Bytes wire = wire_of(every_kind());
  const bool in_place = GENERATE(false, true);
  // Of the last tensor's bytes, only the first few are places of their own.
  for (std::size_t split = 0; split < wire.size() - 4380; ++split) {
    Receiver receiver;
    receiver.in_place = in_place;
    receiver.feed(std::span(wire).first(split));
    receiver.feed(std::span(wire).subspan(split));
    REQUIRE((wire_of(receiver.messages) == wire));
  }

  Receiver receiver;
  receiver.in_place = in_place;
  receiver.feed(wire, [] { return 1; });
  const Batch& batch = std::get<Batch>(receiver.messages.at(0));
  CHECK(batch.program.instructions.at(0).amount == 7);
  CHECK(batch.program.operands == List<Id>{8, 9, 10});
  CHECK(std::get<std::string>(batch.program.attributes.at(1).value) == "text");
  CHECK((receiver.value(2).channel == Channel{3, 4, "name", 5}));
  check_error(receiver.value(3).outcome.failure->error, co::Code::not_found, "what on where: why");
  CHECK(std::get<Report>(receiver.messages.at(5)).drained == -2);
  CHECK(receiver.value(8).outcome.tensor == numbered(1100));
}

TEST_CASE("extreme fields read back, and the commonest headers are short", "[frames]") {
  Receiver receiver;
  receiver.feed(wire_of(extremes()), [] { return 1; });
  CHECK((wire_of(receiver.messages) == wire_of(extremes())));
  const Round& round = std::get<Round>(receiver.messages.at(3));
  CHECK((round.entries.size() == sizeof "entries" + sizeof "tail" && round.source == 300 && round.target == ~0U));
  const CollectiveSpec spec{
      CollectiveSpec::Kind::broadcast, 3, CollectiveSpec::Gives::room, co::DType::f16, -7, {300, 0, 2, 1, 1}, 9};
  ByteQueue packed;
  pack(packed, spec);
  CHECK((unpack_spec(packed.bytes()) == spec));
  const auto& abort = std::get<CollectiveAbort>(receiver.messages.at(7));
  CHECK((abort.first == CollectiveId{2, 3} && abort.source == 6 && abort.target == 7));
  CHECK(abort.failure->error.message().size() == 8192);
  CHECK(std::get<Batch>(receiver.messages.at(8)).parts.at(0)->exports == std::vector<Id>{3});

  CHECK(wire_of({Acks{{1}}}).size() == sizeof(FramePrefix) + 10);
  CHECK(wire_of({Batch{.program = {.instructions = {{}}}}}).size() <= sizeof(FramePrefix) + 44);
  // With the ring's own prefix, that is one cache line.
  CHECK(wire_of({Value{.serial = 1U << 30U, .channel = {.name = "gradient"}, .outcome = {numbered(1)}}}).size() <= 56);
}

TEST_CASE("a kept frame with a new number is the frame of that round", "[frames]") {
  const Bytes entry(20, std::byte{7});
  const Bytes tail(300, std::byte{9});
  for (std::uint64_t first = 0; first < std::uint64_t{1} << 56U; first = RoundFrame::next_longer(first)) {
    RoundFrame frame({~std::uint64_t{0}, {0, first}, 5, 4, entry, tail});
    const std::uint64_t last = RoundFrame::next_longer(first) - 1;
    Bytes expected = wire_of({Round{~std::uint64_t{0}, {0, last}, 5, 4, entry, tail}});
    expected.resize(expected.size() - tail.size());
    CHECK(std::ranges::equal(frame.with_number(last), expected));
  }
}

TEST_CASE("a header that is cut short is refused", "[frames][limits]") {
  std::vector<DataMessage> messages = extremes();
  std::ranges::move(every_kind(), std::back_inserter(messages));
  for (const DataMessage& message : messages) {
    ByteQueue header;
    pack(header, message, FramePrefix::first_payload);
    const std::span<const std::byte> whole = header.bytes();
    for (std::size_t length = 0; length < whole.size(); ++length) {
      const Bytes part(whole.begin(), whole.begin() + static_cast<std::ptrdiff_t>(length));
      check_error(error_of([&] { unpack(part); }), co::Code::data_loss, "malformed");
    }
  }
}

TEST_CASE("chunks begin on a cache line, and are long only while nothing waits behind them", "[frames][fairness]") {
  FrameWriter writer;
  writer.add_message(transfer(1, numbered(FrameWriter::long_chunk_size)));
  const auto write = [&](std::size_t goes) {
    std::size_t length = 0;
    for (std::size_t go = 1; go <= goes; ++go) {
      writer.write_next([&](auto headers, auto chunk) {
        CHECK((go != 1 || headers.size() % 64 == 0));
        length = chunk.size();
        return go == goes ? headers.size() + chunk.size() : 1;
      });
    }
    return length;
  };
  CHECK(write(2) == FrameWriter::chunk_size);
  CHECK(write(1) == FrameWriter::chunk_size);
  CHECK(write(1) == FrameWriter::long_chunk_size);
  writer.add_message(transfer(2, numbered(1)));
  CHECK(write(1) == FrameWriter::chunk_size);
  CHECK(write(1) == FrameWriter::chunk_size);
}

TEST_CASE("large tensors, long headers and control messages survive random splits", "[frames]") {
  std::mt19937 random(GENERATE(1U, 2U, 3U, 4U));
  const auto step = [&] { return 1 + (random() % (1U << (random() % 20))); };
  const std::vector<std::size_t> counts{200'000, 0, 1024, 1025, 65'536, 65'537, 1};
  const co::Tensor control = numbered(70'000);
  const Batch releases{.releases = List<Id>(20'000, 3)};
  FrameWriter writer;
  for (std::size_t i = 0; i < counts.size(); ++i)
    writer.add_message(transfer(i + 1, numbered(counts[i], static_cast<int>(i))));
  writer.add_ping();
  writer.add_control(control.bytes());
  writer.add_message(releases);

  Receiver receiver;
  receiver.in_place = GENERATE(false, true);
  receiver.feed(drain(writer, step), step);
  CHECK(writer.tensor_bytes() + receiver.reader.tensor_bytes() == 0);
  CHECK(std::ranges::equal(receiver.control, control.bytes()));
  REQUIRE(receiver.messages.size() == counts.size() + 1);
  for (const DataMessage& message : receiver.messages) {
    if (const auto* value = std::get_if<Value>(&message)) {
      CHECK(value->outcome.tensor == numbered(counts.at(value->transfer - 1), static_cast<int>(value->transfer - 1)));
    } else {
      CHECK((std::get<Batch>(message).releases == releases.releases));
    }
  }
}

TEST_CASE("a small message waits for one chunk at most, and a channel keeps its order", "[frames][fairness][channel]") {
  FrameWriter writer;
  Receiver receiver;
  writer.add_message(Value{.serial = 1, .outcome = {numbered(FrameWriter::chunk_size)}});
  writer.write_next([&](auto headers, auto chunk) {
    receiver.feed(headers);
    receiver.feed(chunk.first(1));
    return headers.size() + 1;
  });
  writer.add_message(Value{.serial = 2, .outcome = {numbered(1)}});
  for (const bool with_chunk : {true, false}) {
    writer.write_next([&](auto headers, auto chunk) {
      receiver.feed(headers);
      if (with_chunk) receiver.feed(chunk);
      return headers.size() + chunk.size();
    });
  }

  REQUIRE(receiver.messages.size() == 2);
  CHECK(receiver.value(0).stage == Value::Stage::announced);
  CHECK(receiver.value(0).serial == 1);
  CHECK(receiver.value(1).outcome.tensor == numbered(1));
}

TEST_CASE("large tensors go in order within a channel or a client's puts, and take turns otherwise", "[frames]") {
  const co::Tensor large = numbered(FrameWriter::long_chunk_size);
  const co::Tensor medium = numbered(2000);
  FrameWriter writer;
  SECTION("channels") {
    writer.add_message(Value{.serial = 1, .channel = {.name = "a"}, .outcome = {large}});
    writer.add_message(Value{.serial = 2, .channel = {.name = "a"}, .outcome = {medium}});
    writer.add_message(Value{.serial = 3, .channel = {.name = "b"}, .outcome = {medium}});
    CHECK(order_of_arrival(writer) == std::vector<std::uint64_t>{3, 1, 2});
  }
  SECTION("transfers") {
    const bool puts = GENERATE(false, true);
    if (puts) writer.order_transfers();
    writer.add_message(transfer(1, large));
    writer.add_message(transfer(2, medium));
    CHECK(order_of_arrival(writer).at(0) == (puts ? 1U : 2U));
  }
  SECTION("an abort follows all the chunks of a piece") {
    writer.add_message(Piece{.outcome = {large}});
    writer.add_message(CollectiveAbort{.failure = make_failure(co::Error(co::Code::aborted, "why"))});
    Receiver receiver;
    receiver.feed(drain(writer));
    CHECK(std::holds_alternative<CollectiveAbort>(receiver.messages.at(1)));
  }
  CHECK(writer.tensor_bytes() == 0);
}

TEST_CASE("a tensor that does not fit the budget is skipped, and fails alone", "[frames][budget]") {
  Receiver receiver(1000);
  receiver.feed(wire_of({transfer(1, numbered(500)), transfer(2, numbered(100'000))}));
  receiver.feed(wire_of({transfer(3, numbered(3))}));
  check_error(receiver.value(0).outcome.failure->error, co::Code::resource_exhausted);
  check_error(receiver.value(1).outcome.failure->error, co::Code::resource_exhausted);
  CHECK(receiver.value(2).outcome.tensor == numbered(3));
}

TEST_CASE("a bad dtype, shape or length is refused before allocation", "[frames][limits]") {
  const co::Tensor tensor = numbered(77 * 91).reshaped({77, 91});
  Bytes wire = wire_of({transfer(1, tensor)});
  SECTION("dtype") {
    const Bytes other = wire_of({transfer(1, co::Tensor::zeros(co::DType::u32, {77, 91}))});
    *std::ranges::mismatch(wire, other).in1 = std::byte{200};
    check_refused(wire, "no dtype");
  }
  SECTION("a shape whose size wraps round to the length") {
    overwrite(wire, 77, (std::uint64_t{1} << 62U) + 77);
    check_refused(wire, "malformed");
  }
  SECTION("a negative extent") {
    overwrite(wire, 77, static_cast<std::uint64_t>(-77));
    check_refused(wire, "malformed");
  }
  SECTION("an unknown instruction") {
    check_refused(wire_of({Batch{.program = {.instructions = {{.kind = Instruction::Kind{10}}}}}}), "no known kind");
  }
  SECTION("a stage that is never sent") { check_refused(wire_of({Value{Value::Stage::announced}}), "stage"); }
  SECTION("a list that is longer than its frame") {
    wire = wire_of({Acks{List<Id>(3, 0)}});
    overwrite(wire, 3, std::uint64_t{1} << 40U);
    check_refused(wire, "longer than its frame");
  }
  SECTION("a frame that is shorter than its tensor") {
    wire = wire_of({transfer(1, numbered(77))});
    overwrite(wire, 77, 78);
    check_refused(wire, "disagrees with its frame");
  }
  SECTION("a batch that miscounts its operands") {
    check_refused(wire_of({Batch{.program = {.instructions = {{.inputs = 2}}, .operands = {1}}}}), "do not add up");
  }
}

TEST_CASE("a chunk must belong to a tensor, and fit it", "[frames][limits]") {
  Bytes wire = wire_of({transfer(1, numbered(2000))});
  const std::size_t place = wire.size() - 8000 - sizeof(FramePrefix);
  const FramePrefix prefix = GENERATE(FramePrefix{8001, FramePrefix::first_payload}, FramePrefix{8000, 77});
  std::memcpy(&wire[place], &prefix, sizeof prefix);
  Receiver receiver;
  check_error(error_of([&] { receiver.feed(wire); }), co::Code::data_loss);
}

TEST_CASE("damage to any byte gives messages or a refusal, and nothing worse", "[frames][limits]") {
  const Bytes good = GENERATE(false, true) ? wire_of(extremes()) : wire_of(every_kind());
  for (std::size_t place = 0; place < good.size() - 4400; ++place) {
    for (const std::byte flip : {std::byte{0x01}, std::byte{0x80}}) {
      Bytes wire = good;
      wire[place] ^= flip;
      try {
        Receiver(1U << 20U).feed(wire);
      } catch (const co::Error& error) {
        const bool too_long = error.message().find("frame_bytes") != std::string::npos;
        REQUIRE(error.code() == (too_long ? co::Code::resource_exhausted : co::Code::data_loss));
      }
    }
  }
}
