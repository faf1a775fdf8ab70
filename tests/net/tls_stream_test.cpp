// A TLS stream's contract, on a carrier that moves only when the test says so.

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "authority.hpp"
#include "support/catch.hpp"
#include "transport/tls_stream.hpp"

namespace {

using co::detail::Stream;
using co::detail::TlsEngine;

/// One direction of a connection.
struct Conduit {
  /// Calls back whoever can go on, and says whether anyone could.
  bool step() {
    if (writer && bytes.size() < capacity) {
      std::exchange(writer, nullptr)->on_writable();
      return true;
    }
    if (!reader || (bytes.empty() && !ended)) return false;
    const std::size_t count = std::min(bytes.size(), target.size());
    std::memcpy(target.data(), bytes.data(), count);
    bytes.erase(0, count);
    ++reads;
    std::exchange(reader, nullptr)->on_read(count, {});
    return true;
  }

  std::string bytes;
  std::size_t capacity = std::numeric_limits<std::size_t>::max();
  bool ended = false;
  int reads = 0;
  int writes = 0;
  std::span<std::byte> target;
  std::shared_ptr<Stream::Observer> reader, writer;
};

class Carrier final : public Stream {
 public:
  Carrier(Conduit& in, Conduit& out) : in_(in), out_(out) {}

  void read(std::span<std::byte> first, std::span<std::byte> /*second*/, std::shared_ptr<Observer> observer) override {
    in_.target = first;
    in_.reader = std::move(observer);
  }
  std::size_t write(std::span<const std::byte> first, std::span<const std::byte> /*second*/,
                    std::error_code& error) override {
    if (out_.ended) error = std::make_error_code(std::errc::broken_pipe);
    const std::size_t count = error ? 0 : std::min(first.size(), out_.capacity - out_.bytes.size());
    out_.bytes.append(reinterpret_cast<const char*>(first.data()), count);
    ++out_.writes;
    return count;
  }
  void await_writable(std::shared_ptr<Observer> observer) override { out_.writer = std::move(observer); }
  void end_writing() override { out_.ended = true; }
  void close() override { in_.ended = out_.ended = true; }
  std::string peer() const override { return "the other end"; }

 private:
  Conduit& in_;
  Conduit& out_;
};

/// Reads to the end, a few bytes at a time.
struct Endpoint final : Stream::Observer, std::enable_shared_from_this<Endpoint> {
  void read() {
    in_call = true;
    stream->read(std::span(buffer).first(700), std::span(buffer).subspan(700), shared_from_this());
    in_call = false;
  }
  std::size_t write(std::string_view first, std::string_view second = {}) {
    return stream->write(std::as_bytes(std::span(first)), std::as_bytes(std::span(second)), write_error);
  }

  void on_read(std::size_t bytes, std::error_code error) override {
    if (in_call) FAIL("it called back from inside a call");
    got.append(reinterpret_cast<const char*>(buffer.data()), bytes);
    if (bytes != 0) return read();
    end = error;
  }
  void on_writable() override { ++wakes; }

  std::unique_ptr<Stream> stream;
  std::array<std::byte, 1000> buffer{};
  std::string got;
  std::optional<std::error_code> end;
  std::error_code write_error;
  int wakes = 0;
  bool in_call = false;
};

std::shared_ptr<const co::detail::Credentials> fresh_credentials() {
  return std::make_shared<const co::detail::Credentials>(bench::Authority().issue());
}

struct Tunnel {
  explicit Tunnel(const std::shared_ptr<const co::detail::Credentials>& credentials = fresh_credentials()) {
    auto dialler = std::make_unique<TlsEngine>(credentials, "127.0.0.1");
    auto acceptor = std::make_unique<TlsEngine>(credentials, std::nullopt);
    const auto turn = [](TlsEngine& from, TlsEngine& to) {
      const bool done = from.handshake();
      std::ranges::copy(from.output(), to.input_buffer().begin());
      to.received(from.output().size());
      from.sent(from.output().size());
      return done;
    };
    turn(*dialler, *acceptor);
    turn(*acceptor, *dialler);
    REQUIRE(turn(*dialler, *acceptor));
    REQUIRE(acceptor->handshake());
    REQUIRE(acceptor->output().empty());  // no session ticket
    sender->stream = make_tls_stream(io->get_executor(), std::make_unique<Carrier>(back, forth), std::move(dialler));
    taker->stream = make_tls_stream(io->get_executor(), std::make_unique<Carrier>(forth, back), std::move(acceptor));
    taker->read();
  }

  void settle() {
    for (bool moved = true; moved;) {
      io->restart();
      moved = io->poll() != 0 || forth.step() || back.step();
    }
  }

  std::unique_ptr<asio::io_context> io = std::make_unique<asio::io_context>();
  Conduit forth, back;
  std::shared_ptr<Endpoint> sender = std::make_shared<Endpoint>();
  std::shared_ptr<Endpoint> taker = std::make_shared<Endpoint>();
};

std::string prose(std::size_t length) {
  std::string text;
  for (int i = 0; text.size() < length; ++i) text += std::to_string(i) + " ";
  return text.substr(0, length);
}

/// A record's header, content type and tag.
constexpr std::size_t record_overhead = 22;

}  // namespace

TEST_CASE("TLS sends full records in one write, and delivers them with no more input", "[tls]") {
  Tunnel t;
  const std::string text = prose(3 * TlsEngine::longest_record);
  CHECK(t.sender->write("header", text) == 6 + text.size());
  CHECK(t.forth.writes == 1);
  CHECK(t.forth.bytes.size() == 6 + text.size() + (4 * record_overhead));
  t.settle();
  CHECK(t.forth.reads == 1);
  CHECK(t.taker->got == "header" + text);
  CHECK_FALSE(t.taker->end);
}

TEST_CASE("A short TLS write is followed by a wake, however little the carrier takes", "[tls]") {
  Tunnel t;
  t.forth.capacity = GENERATE(3, 5000, 70'000);
  const std::string text = prose(200'000);
  std::string_view rest = text;
  int short_writes = 0;
  for (rest.remove_prefix(t.sender->write(rest)); !rest.empty(); rest.remove_prefix(t.sender->write(rest))) {
    CHECK(t.sender->write(rest) == 0);
    t.sender->stream->await_writable(t.sender);
    t.settle();
    REQUIRE(t.sender->wakes == ++short_writes);
  }
  t.settle();
  CHECK(short_writes > 0);
  CHECK(t.taker->got == text);
}

TEST_CASE("What TLS has accepted drains by itself, before the end", "[tls]") {
  Tunnel t;
  t.forth.capacity = 100;
  const std::string text = prose(20'000);
  CHECK(t.sender->write(text) == text.size());
  t.sender->stream->end_writing();
  CHECK_FALSE(t.forth.ended);
  t.settle();
  CHECK(t.forth.ended);
  CHECK(t.taker->got == text);
  CHECK(t.taker->end == std::error_code());

  t.sender->read();
  t.taker->write("the other way is still open");
  t.settle();
  CHECK(t.sender->got == "the other way is still open");
  CHECK(t.sender->write("more") == 0);
  CHECK(t.sender->write_error);
}

TEST_CASE("A TLS stream that is cut or changed at any byte ends with an error", "[tls]") {
  const auto credentials = fresh_credentials();
  const bool cut = GENERATE(true, false);
  for (std::size_t place = 0; place < 3 + 3 + 2 + (3 * record_overhead); ++place) {
    INFO((cut ? "cut at " : "changed at ") << place);
    Tunnel t(credentials);
    t.sender->write("one", "two");
    t.sender->stream->end_writing();
    if (cut) {
      t.forth.bytes.resize(place);
    } else {
      t.forth.bytes.at(place) ^= 1;
    }
    t.settle();
    CHECK(t.taker->got == std::string("onetwo").substr(0, place / (3 + record_overhead) * 3));
    CHECK(t.taker->end.value_or(std::error_code()));
  }
}

TEST_CASE("Closing a TLS stream fails its read, even one that had its bytes", "[tls]") {
  Tunnel t;
  if (GENERATE(false, true)) {
    t.sender->write(prose(5000));
    t.forth.step();
  }
  const std::size_t before = t.taker->got.size();
  t.taker->stream->close();
  CHECK_FALSE(t.taker->end);
  t.settle();
  CHECK(t.taker->got.size() == before);
  CHECK(t.taker->end.value_or(std::error_code()));
}

TEST_CASE("A TLS stream keeps no observer alive when its loop ends, and may go before its waits", "[tls]") {
  Tunnel t;
  t.forth.capacity = 10'000;
  t.sender->write(prose(50'000));
  const std::array<std::weak_ptr<Endpoint>, 2> ends{t.sender, t.taker};
  if (GENERATE(false, true)) t.sender->stream->await_writable(t.sender);
  t.sender.reset();
  t.taker.reset();
  for (int i = 0; i < 3; ++i) t.forth.step();
  t.io.reset();
  t.forth = {};
  CHECK(ends[0].expired());
  CHECK(ends[1].expired());
}

TEST_CASE("A long TLS stream changes its key", "[tls]") {
  Tunnel t;
  constexpr std::size_t records = TlsEngine::records_per_key + 10;
  for (std::size_t i = 0; i < records; ++i) t.sender->write("x");
  constexpr std::size_t key_update = 5 + record_overhead;
  CHECK(t.forth.bytes.size() == (records * (1 + record_overhead)) + key_update);
  t.settle();
  CHECK(t.taker->got.size() == records);
  CHECK_FALSE(t.taker->end);
}
