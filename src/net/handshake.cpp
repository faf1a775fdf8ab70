#include <coterie/net/handshake.hpp>

#include <coterie/base/promise.hpp>

#include <array>
#include <cstring>

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

namespace coterie::detail {
namespace {

constexpr std::array<char, 8> magic{'C', 'O', 'T', 'E', 'R', 'I', 'E', '\n'};

/// Both sides send one. Its layout is the same in every protocol version, so that a mismatch can be named.
struct Hello {
  std::array<char, 8> magic{};
  std::uint16_t version = 0;
  std::uint8_t has_secret = 0;
  std::array<std::uint8_t, 5> reserved{};
  std::array<std::byte, 32> challenge{};
};
static_assert(sizeof(Hello) == 48);

using Proof = std::array<unsigned char, 32>;

/// Exact reads and writes, as coroutines. It owns the stream and the buffer, so a cancelled read touches nothing freed.
class Dialogue final : public Stream::Observer, public std::enable_shared_from_this<Dialogue> {
 public:
  explicit Dialogue(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  template <class T>
  Async<T> read() {
    static_assert(sizeof(T) <= sizeof buffer_);
    for (std::size_t got = 0; got < sizeof(T);) {
      const Future<std::size_t> arrived;
      waiter_ = arrived.promise();
      stream_->read(std::span(buffer_).subspan(got, sizeof(T) - got), {}, shared_from_this());
      got += co_await arrived.get();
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
    for (auto rest = std::span<const std::byte>(std::as_bytes(std::span(&value, 1)));;) {
      std::error_code error;
      rest = rest.subspan(stream_->write(rest, {}, error));
      if (error) throw Error(Code::unavailable, "the connection broke during the handshake: " + error.message());
      if (rest.empty()) co_return;
      const Future<std::size_t> writable;
      waiter_ = writable.promise();
      stream_->await_writable(shared_from_this());
      co_await writable.get();
    }
  }

  std::unique_ptr<Stream> release() noexcept { return std::move(stream_); }
  void close() { stream_->close(); }

 private:
  void on_read(std::size_t bytes, std::error_code error) override {
    if (bytes != 0) {
      waiter_.set(bytes);
    } else {
      waiter_.fail(Error(Code::unavailable, "the connection ended during the handshake" +
                                                (error ? ": " + error.message() : std::string())));
    }
  }
  void on_writable() override { waiter_.set(); }

  std::unique_ptr<Stream> stream_;
  std::array<std::byte, sizeof(Hello)> buffer_{};
  Promise<std::size_t> waiter_;
};

void check_agreement(const Hello& ours, const Hello& theirs) {
  if (theirs.version != ours.version) {
    throw Error(Code::failed_precondition,
                fmt::format("the peer speaks protocol version {}, and this side {}", theirs.version, ours.version));
  }
  if (theirs.has_secret == ours.has_secret) return;
  throw Error(Code::unauthenticated, ours.has_secret != 0 ? "this side has a shared secret, and the peer has none"
                                                          : "the peer has a shared secret, and this side has none");
}

/// Covers who is proving, so that a proof cannot be reflected, and both hellos, so that it fits no other connection.
Proof prove(const std::string& secret, Side prover, const Hello& dialler, const Hello& acceptor) {
  std::array<unsigned char, 1 + (2 * sizeof(Hello))> transcript{static_cast<unsigned char>(prover)};
  std::memcpy(&transcript[1], &dialler, sizeof dialler);
  std::memcpy(&transcript[1 + sizeof dialler], &acceptor, sizeof acceptor);
  Proof proof{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()), transcript.data(), transcript.size(),
           proof.data(), nullptr) == nullptr) {
    throw Error(Code::internal, "OpenSSL could not compute an HMAC");
  }
  return proof;
}

bool same(const Proof& a, const Proof& b) { return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0; }

Error wrong_secret() { return {Code::unauthenticated, "the two sides have different shared secrets"}; }

Async<> as_dialler(std::shared_ptr<Dialogue> dialogue, Hello ours, std::string secret) {
  co_await dialogue->write(ours);
  const Hello theirs = co_await dialogue->read<Hello>();
  check_agreement(ours, theirs);
  if (secret.empty()) co_return;
  co_await dialogue->write(prove(secret, Side::dialler, ours, theirs));
  const Proof proof = co_await dialogue->read<Proof>();
  if (!same(proof, prove(secret, Side::acceptor, ours, theirs))) throw wrong_secret();
}

Async<> as_acceptor(std::shared_ptr<Dialogue> dialogue, Hello ours, std::string secret) {
  const Hello theirs = co_await dialogue->read<Hello>();
  co_await dialogue->write(ours);
  check_agreement(ours, theirs);
  if (secret.empty()) co_return;
  // The dialler proves itself first, so that a stranger gets nothing to guess the secret from.
  const Proof proof = co_await dialogue->read<Proof>();
  const bool known = same(proof, prove(secret, Side::dialler, theirs, ours));
  const Proof answer = known ? prove(secret, Side::acceptor, theirs, ours) : Proof{};
  co_await dialogue->write(answer);
  if (!known) throw wrong_secret();
}

}  // namespace

Async<std::unique_ptr<Stream>> shake_hands(std::unique_ptr<Stream> stream, Side side, std::string secret) {
  Hello ours{.magic = magic, .version = protocol_version, .has_secret = static_cast<std::uint8_t>(!secret.empty())};
  Loop::of(co_await asio::this_coro::executor)->random().fill(ours.challenge);
  const auto dialogue = std::make_shared<Dialogue>(std::move(stream));
  try {
    const auto play = side == Side::dialler ? as_dialler : as_acceptor;
    co_await play(dialogue, ours, std::move(secret));
  } catch (...) {
    dialogue->close();
    throw;
  }
  co_return dialogue->release();
}

}  // namespace coterie::detail
