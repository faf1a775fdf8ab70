#include "link/handshake.hpp"

#include <coterie/base/async.hpp>
#include <coterie/base/promise.hpp>

#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include "transport/shared_memory.hpp"
#include "transport/tls_stream.hpp"

namespace coterie::detail {
namespace {

constexpr std::array<char, 8> magic{'C', 'O', 'T', 'E', 'R', 'I', 'E', '\n'};

enum class SharedMemory : std::uint8_t { no, if_possible, required };

/// Both sides send one. Its layout is the same in every protocol version, so that a mismatch can be named.
struct Hello {
  std::array<char, 8> magic{};
  std::uint16_t version = 0;
  std::uint8_t has_secret = 0;
  SharedMemory shared_memory = SharedMemory::no;
  std::uint8_t has_tls = 0;
  std::array<std::uint8_t, 3> reserved{};
  std::array<std::byte, 32> challenge{};
};
static_assert(sizeof(Hello) == 48);

using Proof = std::array<unsigned char, 32>;

/// What a proof covers: the dialler's hello, the acceptor's and, with TLS, the connection's seal.
using Transcript = std::vector<std::byte>;

/// Each step of the move to shared memory: the acceptor names its socket, the dialler its token, and the acceptor
/// gives the verdict.
struct Move {
  std::uint16_t goes_on = 0;
  /// The dialler's, as the acceptor sees it.
  std::uint16_t port = 0;
  Nonce nonce{};
};

/// Exact reads and writes, as coroutines. It owns the stream and the buffer, so a cancelled read touches nothing freed.
class Dialogue final : public Stream::Observer, public std::enable_shared_from_this<Dialogue> {
 public:
  explicit Dialogue(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  template <class T>
  Async<T> read() {
    static_assert(sizeof(T) <= sizeof buffer_);
    for (std::size_t got = 0; got < sizeof(T);) {
      got += co_await read_some(std::span(buffer_).subspan(got, sizeof(T) - got));
      // Junk is refused at its first wrong byte, not when enough of it has come.
      if (std::is_same_v<T, Hello> && std::memcmp(buffer_.data(), magic.data(), std::min(got, magic.size())) != 0) {
        throw Error(Code::unavailable, "the peer does not speak Coterie's protocol");
      }
    }
    T value;
    std::memcpy(&value, buffer_.data(), sizeof value);
    co_return value;
  }

  template <class T>
  Async<> write(T value) {
    co_await write_all(std::as_bytes(std::span(&value, 1)));
  }

  /// Makes TLS's handshake, after which all is said inside it.
  Async<TlsEngine::Seal> start_tls(std::unique_ptr<TlsEngine> engine, Transcript hellos) {
    tls_ = engine.get();
    shaking_ = std::move(engine);
    for (;;) {
      const bool done = tls_->shake();
      if (tls_->failure()) {
        co_await attempt(within(Duration(0.5), part()));
        throw Error(*tls_->failure());
      }
      co_await write_all(tls_->output());
      tls_->sent(tls_->output().size());
      if (done) break;
      const std::size_t count = co_await read_some(tls_->room());
      tls_->received(count);
    }
    const asio::any_io_executor executor = co_await asio::this_coro::executor;
    stream_ = make_tls_stream(executor, std::move(stream_), std::move(shaking_));
    co_return tls_->seal(hellos);
  }

  std::unique_ptr<Stream> release() noexcept { return std::move(stream_); }
  void close() {
    if (stream_) stream_->close();
  }
  const Stream& stream() const noexcept { return *stream_; }

 private:
  Async<std::size_t> read_some(std::span<std::byte> into) {
    const Future<std::size_t> arrived;
    waiter_ = arrived.promise();
    stream_->read(into, {}, shared_from_this());
    co_return co_await arrived.get();
  }

  Async<> write_all(std::span<const std::byte> rest) {
    while (!rest.empty()) {
      std::error_code error;
      rest = rest.subspan(stream_->write(rest, {}, error));
      if (error) throw Error(Code::unavailable, "the connection broke during the handshake: " + error.message());
      if (rest.empty()) break;
      const Future<std::size_t> writable;
      waiter_ = writable.promise();
      stream_->await_writable(shared_from_this());
      co_await writable.get();
    }
  }

  /// Sends the alert that says why TLS failed, and reads to the end: a close with unread input could lose the alert.
  Async<> part() {
    co_await write_all(tls_->output());
    stream_->end_writing();
    for (;;) co_await read_some(tls_->room());
  }

  void on_read(std::size_t bytes, std::error_code error) override {
    if (bytes != 0) {
      waiter_.set(bytes);
    } else if (tls_ != nullptr && tls_->failure()) {
      waiter_.fail(*tls_->failure());
    } else {
      waiter_.fail(Error(Code::unavailable, "the connection ended during the handshake" +
                                                (error ? ": " + error.message() : std::string())));
    }
  }
  void on_writable() override { waiter_.set(); }

  std::unique_ptr<TlsEngine> shaking_;
  TlsEngine* tls_ = nullptr;  // that, and then the stream's
  std::unique_ptr<Stream> stream_;
  std::array<std::byte, sizeof(Hello)> buffer_{};
  Promise<std::size_t> waiter_;
};

void check_agreement(const Hello& ours, const Hello& theirs) {
  if (theirs.version != ours.version) {
    throw Error(Code::failed_precondition,
                fmt::format("the peer speaks protocol version {}, and this side {}", theirs.version, ours.version));
  }
  if (theirs.has_tls != ours.has_tls) {
    throw Error(Code::unauthenticated, ours.has_tls != 0 ? "this side uses TLS, and the peer does not"
                                                         : "the peer uses TLS, and this side does not");
  }
  if (theirs.has_secret == ours.has_secret) return;
  throw Error(Code::unauthenticated, ours.has_secret != 0 ? "this side has a shared secret, and the peer has none"
                                                          : "the peer has a shared secret, and this side has none");
}

template <class T>
void transcribe(Transcript& transcript, const T& message) {
  const auto bytes = std::as_bytes(std::span(&message, 1));
  transcript.insert(transcript.end(), bytes.begin(), bytes.end());
}

/// Covers who is proving, so that a proof cannot be reflected, and the transcript, so that it fits no other connection.
Proof prove(const std::string& secret, Side prover, Transcript transcript) {
  transcript.insert(transcript.begin(), static_cast<std::byte>(prover));
  Proof proof{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(transcript.data()), transcript.size(), proof.data(),
           nullptr) == nullptr) {
    throw Error(Code::internal, "OpenSSL could not compute an HMAC");
  }
  return proof;
}

bool same(const Proof& a, const Proof& b) { return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0; }

/// The hellos crossed in the open, so each side shows, by a seal that is made from them, what it saw.
Async<TlsEngine::Seal> move_into_tls(std::shared_ptr<Dialogue> dialogue, Side side, LinkOptions options,
                                     Transcript hellos) {
  std::optional<std::string> host;
  if (side == Side::dialler) host = options.host;
  auto engine = std::make_unique<TlsEngine>(options.tls, host);
  const TlsEngine::Seal ours = co_await dialogue->start_tls(std::move(engine), std::move(hellos));
  // The dialler's handshake ends before its certificate is judged, so it waits for this, or for an alert.
  if (side == Side::acceptor) co_await dialogue->write(ours);
  const TlsEngine::Seal theirs = co_await dialogue->read<TlsEngine::Seal>();
  if (side == Side::dialler) co_await dialogue->write(ours);
  if (!same(ours, theirs)) throw Error(Code::unauthenticated, "the opening of the handshake was changed on the way");
  co_return ours;
}

Async<> prove_secret(std::shared_ptr<Dialogue> dialogue, Side side, std::string secret, Transcript transcript) {
  // The dialler proves itself first, so that a stranger gets nothing to guess the secret from.
  const Proof ours = prove(secret, side, transcript);
  if (side == Side::dialler) co_await dialogue->write(ours);
  const Proof theirs = co_await dialogue->read<Proof>();
  const bool known = same(theirs, prove(secret, side == Side::dialler ? Side::acceptor : Side::dialler, transcript));
  const Proof answer = known ? ours : Proof{};
  if (side == Side::acceptor) co_await dialogue->write(answer);
  if (!known) throw Error(Code::unauthenticated, "the two sides have different shared secrets");
}

/// Gives the peer's hello, once each side has shown the other all that its options ask for.
Async<Hello> authenticate(std::shared_ptr<Dialogue> dialogue, Side side, Hello ours, LinkOptions options) {
  if (side == Side::dialler) co_await dialogue->write(ours);
  const Hello theirs = co_await dialogue->read<Hello>();
  if (side == Side::acceptor) co_await dialogue->write(ours);
  check_agreement(ours, theirs);

  Transcript transcript;
  transcribe(transcript, side == Side::dialler ? ours : theirs);
  transcribe(transcript, side == Side::dialler ? theirs : ours);
  if (options.tls) {
    const TlsEngine::Seal seal = co_await move_into_tls(dialogue, side, options, transcript);
    transcribe(transcript, seal);
  }
  if (!options.secret.empty()) co_await prove_secret(dialogue, side, std::move(options.secret), std::move(transcript));
  co_return theirs;
}

using Moved = Result<std::unique_ptr<Stream>>;

Error peer_gave_up() { return {Code::failed_precondition, "the peer is on another host, or could not set it up"}; }

template <class F>
Result<std::invoke_result_t<F>> try_to(F f) {
  try {
    return f();
  } catch (const Error& error) {
    return error;
  }
}

Async<Moved> move_as_dialler(std::shared_ptr<Dialogue> dialogue, bool required) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  const Move offer = co_await dialogue->read<Move>();
  if (offer.goes_on == 0) co_return peer_gave_up();
  Move answer;
  Loop::of(executor)->random().fill(answer.nonce);
  Moved rings = try_to([&] {
    // Whoever puts a proxy or a tunnel in between means the bytes to go through it.
    if (!required && offer.port != dialogue->stream().ports().first) throw peer_gave_up();
    return offer_rings(executor, offer.nonce, answer.nonce, dialogue->stream().peer());
  });
  answer.goes_on = rings ? 1 : 0;
  co_await dialogue->write(answer);
  if (!rings) co_return std::move(rings);
  const Move verdict = co_await dialogue->read<Move>();
  if (verdict.goes_on == 0) co_return peer_gave_up();
  co_return std::move(rings);
}

Async<Moved> move_as_acceptor(std::shared_ptr<Dialogue> dialogue) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  Move offer{.port = dialogue->stream().ports().second};
  Loop::of(executor)->random().fill(offer.nonce);
  const Result<File> listener = try_to([&] { return listen_on_host(offer.nonce); });
  offer.goes_on = listener ? 1 : 0;
  co_await dialogue->write(offer);
  if (!listener) co_return listener.error();
  const Move answer = co_await dialogue->read<Move>();
  if (answer.goes_on == 0) co_return peer_gave_up();
  Moved rings = try_to([&] { return take_rings(executor, *listener, answer.nonce, dialogue->stream().peer()); });
  Move verdict;
  verdict.goes_on = rings ? 1 : 0;
  co_await dialogue->write(verdict);
  co_return std::move(rings);
}

Async<std::unique_ptr<Stream>> converse(std::shared_ptr<Dialogue> dialogue, Side side, LinkOptions options) {
  Hello ours{.magic = magic,
             .version = protocol_version,
             .has_secret = static_cast<std::uint8_t>(!options.secret.empty()),
             .has_tls = static_cast<std::uint8_t>(options.tls != nullptr)};
  if (options.transport != Transport::tcp && dialogue->stream().ports().first != 0)
    ours.shared_memory = SharedMemory::if_possible;
  if (options.transport == Transport::shared_memory) ours.shared_memory = SharedMemory::required;
  Loop::of(co_await asio::this_coro::executor)->random().fill(ours.challenge);
  const Hello theirs = co_await authenticate(dialogue, side, ours, std::move(options));

  const bool required = ours.shared_memory == SharedMemory::required || theirs.shared_memory == SharedMemory::required;
  std::optional<Error> obstacle = Error(Code::failed_precondition, "the other side is set to use TCP");
  if (ours.shared_memory != SharedMemory::no && theirs.shared_memory != SharedMemory::no) {
    Async<Moved> move = side == Side::dialler ? move_as_dialler(dialogue, required) : move_as_acceptor(dialogue);
    Moved rings = co_await std::move(move);
    if (rings) co_return std::move(rings).value();
    obstacle = rings.error();
  }
  if (!required) co_return dialogue->release();
  throw Error(Code::failed_precondition, "one side requires shared memory (transport), but " + obstacle->message());
}

}  // namespace

LinkOptions link_options(std::string secret, Transport transport, const TlsOptions& tls) {
  LinkOptions options{std::move(secret), transport};
  if (!(tls.certificate + tls.key + tls.authority + tls.peer_name).empty()) {
    options.tls = std::make_shared<const Credentials>(tls);
    options.tls->check_dates();
  }
  return options;
}

std::uint64_t alias_of(std::uint64_t context) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  if (EVP_Digest(&context, sizeof context, digest.data(), nullptr, EVP_sha256(), nullptr) != 1)
    throw Error(Code::internal, "OpenSSL could not compute a digest");
  std::uint64_t alias = 0;
  std::memcpy(&alias, digest.data(), sizeof alias);
  return alias | 1U;  // zero stands for no context
}

Async<std::unique_ptr<Stream>> shake_hands(std::unique_ptr<Stream> stream, Side side, LinkOptions options) {
  const auto dialogue = std::make_shared<Dialogue>(std::move(stream));
  try {
    co_return co_await converse(dialogue, side, std::move(options));
  } catch (...) {
    dialogue->close();
    throw;
  }
}

}  // namespace coterie::detail
