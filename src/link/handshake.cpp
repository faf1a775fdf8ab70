#include "link/handshake.hpp"

#include <coterie/base/async.hpp>
#include <coterie/base/loop.hpp>

#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include "base/refuse.hpp"
#include "link/handshake_io.hpp"
#include "link/shared_memory_upgrade.hpp"
#include "transport/credential_files.hpp"

namespace coterie::detail {
namespace {

constexpr std::array<char, 8> magic{'C', 'O', 'T', 'E', 'R', 'I', 'E', '\n'};

enum class SharedMemory : std::uint8_t { no, if_possible, required };

/// The first message of each side. Its layout is the same in every protocol version, so that a mismatch can be named.
struct Hello {
  std::array<char, 8> magic{};
  std::uint16_t version = 0;
  std::uint8_t has_secret = 0;
  SharedMemory shared_memory = SharedMemory::no;
  std::uint8_t has_tls = 0;
  /// Set by an acceptor that will close the connection, because it has no descriptor for it.
  std::uint8_t no_descriptors = 0;
  std::array<std::uint8_t, 2> reserved{};
  std::array<std::byte, 32> challenge{};
};
static_assert(sizeof(Hello) == 48);

using Proof = std::array<unsigned char, 32>;

/// What a proof covers: the dialler's hello, the acceptor's and, with TLS, the channel binding.
using Transcript = std::vector<std::byte>;

void check_agreement(const Hello& ours, const Hello& theirs) {
  if (theirs.version != ours.version) {
    refuse<Code::failed_precondition>("the peer speaks protocol version {}, and this side {}", theirs.version,
                                      ours.version);
  }
  if (theirs.no_descriptors != 0)
    refuse<Code::unavailable>("it has no file descriptor left for the link: raise its limit by ulimit -n");
  if (theirs.has_tls != ours.has_tls) {
    throw Error(Code::unauthenticated, ours.has_tls != 0 ? "this side uses TLS, and the peer does not"
                                                         : "the peer uses TLS, and this side does not");
  }
  if (theirs.has_secret == ours.has_secret) return;
  throw Error(Code::unauthenticated, ours.has_secret != 0 ? "this side has a shared secret, and the peer has none"
                                                          : "the peer has a shared secret, and this side has none");
}

template <class T>
void append_to(Transcript& transcript, const T& message) {
  const auto bytes = std::as_bytes(std::span(&message, 1));
  transcript.insert(transcript.end(), bytes.begin(), bytes.end());
}

/// The HMAC covers `prover`, so that a proof cannot be sent back, and `transcript`, so that it fits no other
/// connection.
Proof prove(const std::string& secret, Side prover, Transcript transcript) {
  transcript.insert(transcript.begin(), static_cast<std::byte>(prover));
  Proof proof{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(transcript.data()), transcript.size(), proof.data(),
           nullptr) == nullptr) {
    refuse<Code::internal>("OpenSSL could not compute an HMAC");
  }
  return proof;
}

bool same(const Proof& a, const Proof& b) { return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0; }

/// Starts TLS. The hellos were sent in plain text, so the sides compare a channel binding derived from them to detect
/// tampering.
Async<TlsEngine::ChannelBinding> upgrade_to_tls(std::shared_ptr<HandshakeIo> io, Side side, LinkOptions options,
                                                Transcript hellos) {
  std::optional<std::string> host;
  if (side == Side::dialler) host = options.host;
  auto engine = std::make_unique<TlsEngine>(options.tls->current(), host);
  const TlsEngine::ChannelBinding ours = co_await io->start_tls(std::move(engine), std::move(hellos));
  // The dialler's TLS handshake ends before the acceptor has checked its certificate, so the acceptor writes first.
  if (side == Side::acceptor) co_await io->write(ours);
  const TlsEngine::ChannelBinding theirs = co_await io->read<TlsEngine::ChannelBinding>();
  if (side == Side::dialler) co_await io->write(ours);
  if (!same(ours, theirs)) refuse<Code::unauthenticated>("the opening of the handshake was changed on the way");
  co_return ours;
}

Async<> prove_secret(std::shared_ptr<HandshakeIo> io, Side side, std::string secret, Transcript transcript) {
  // The dialler proves itself first, so that an unknown dialler gets no HMAC to guess the secret from.
  const Proof ours = prove(secret, side, transcript);
  if (side == Side::dialler) co_await io->write(ours);
  const Proof theirs = co_await io->read<Proof>();
  const bool known = same(theirs, prove(secret, side == Side::dialler ? Side::acceptor : Side::dialler, transcript));
  const Proof answer = known ? ours : Proof{};
  if (side == Side::acceptor) co_await io->write(answer);
  if (!known) refuse<Code::unauthenticated>("the two sides have different shared secrets");
}

/// Exchanges hellos, then starts TLS and proves the secret if `options` ask for them. Returns the peer's hello.
Async<Hello> authenticate(std::shared_ptr<HandshakeIo> io, Side side, Hello ours, LinkOptions options) {
  if (side == Side::dialler) co_await io->write(ours);
  const Hello theirs = co_await io->read<Hello>(std::as_bytes(std::span(magic)));
  if (side == Side::acceptor) co_await io->write(ours);
  check_agreement(ours, theirs);

  Transcript transcript;
  append_to(transcript, side == Side::dialler ? ours : theirs);
  append_to(transcript, side == Side::dialler ? theirs : ours);
  if (options.tls) {
    const TlsEngine::ChannelBinding binding = co_await upgrade_to_tls(io, side, options, transcript);
    append_to(transcript, binding);
  }
  if (!options.secret.empty()) co_await prove_secret(io, side, std::move(options.secret), std::move(transcript));
  co_return theirs;
}

Async<std::unique_ptr<Stream>> run_handshake(std::shared_ptr<HandshakeIo> io, Side side, LinkOptions options) {
  Hello ours{.magic = magic,
             .version = protocol_version,
             .has_secret = static_cast<std::uint8_t>(!options.secret.empty()),
             .has_tls = static_cast<std::uint8_t>(options.tls != nullptr)};
  if (options.transport != Transport::tcp && io->stream().ports().first != 0)
    ours.shared_memory = SharedMemory::if_possible;
  if (options.transport == Transport::shared_memory) ours.shared_memory = SharedMemory::required;
  Loop::of(co_await asio::this_coro::executor)->random().fill(ours.challenge);
  const Hello theirs = co_await authenticate(io, side, ours, std::move(options));

  const bool required = ours.shared_memory == SharedMemory::required || theirs.shared_memory == SharedMemory::required;
  std::optional<Error> why_not = Error(Code::failed_precondition, "the other side is set to use TCP");
  if (ours.shared_memory != SharedMemory::no && theirs.shared_memory != SharedMemory::no) {
    Result<std::unique_ptr<Stream>> rings = co_await upgrade_to_shared_memory(io, side, required);
    if (rings) co_return std::move(rings).value();
    why_not = rings.error();
  }
  if (!required) co_return io->release();
  throw Error(Code::failed_precondition, "one side requires shared memory (transport), but " + why_not->message());
}

}  // namespace

LinkOptions link_options(std::string secret, Transport transport, const TlsOptions& tls, LogSink log) {
  // OpenSSL would otherwise free its state at exit, before a static `Runtime` has stopped using it.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  LinkOptions options{std::move(secret), transport};
  if (!(tls.certificate + tls.key + tls.authority + tls.peer_name).empty()) {
    options.tls = std::make_shared<CredentialFiles>(tls, std::move(log));
    options.tls->current()->check_dates();
  }
  return options;
}

std::span<const std::byte> hello_without_descriptors() noexcept {
  static constexpr Hello hello{.magic = magic, .version = protocol_version, .no_descriptors = 1};
  return std::as_bytes(std::span(&hello, 1));
}

std::uint64_t alias_of(std::uint64_t context) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  if (EVP_Digest(&context, sizeof context, digest.data(), nullptr, EVP_sha256(), nullptr) != 1)
    refuse<Code::internal>("OpenSSL could not compute a digest");
  std::uint64_t alias = 0;
  std::memcpy(&alias, digest.data(), sizeof alias);
  return alias | 1U;  // zero stands for no context
}

Async<std::unique_ptr<Stream>> shake_hands(std::unique_ptr<Stream> stream, Side side, LinkOptions options) {
  const auto io = std::make_shared<HandshakeIo>(std::move(stream));
  try {
    co_return co_await run_handshake(io, side, std::move(options));
  } catch (...) {
    io->close();
    throw;
  }
}

}  // namespace coterie::detail
