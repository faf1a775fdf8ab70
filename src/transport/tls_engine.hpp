#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <openssl/bio.h>

#include "transport/tls_credentials.hpp"

namespace coterie::detail {

/// One end of a TLS connection, without I/O: ciphertext comes in through `room`, and goes out through `output`.
class TlsEngine {
 public:
  static constexpr std::size_t longest_record = 16U << 10U;
  /// Far below the number that one AES-GCM key may protect, which a busy link would reach within minutes.
  static constexpr std::uint32_t records_per_key = 1U << 16U;

  using Seal = std::array<unsigned char, 32>;

  /// With `dialled_host`, this is the end that dialled.
  TlsEngine(std::shared_ptr<const Credentials> credentials, const std::optional<std::string>& dialled_host);
  TlsEngine(const TlsEngine&) = delete;
  TlsEngine& operator=(const TlsEngine&) = delete;
  ~TlsEngine() = default;

  /// Where the next ciphertext belongs. Only when there is no `input_left`.
  std::span<std::byte> room() noexcept { return *input_; }
  void received(std::size_t bytes) noexcept { unread_ = room().first(bytes); }
  /// Whether `decrypt` has something to work on.
  bool input_left() const noexcept;

  /// The ciphertext that is still to be sent.
  std::span<const std::byte> output() const noexcept { return std::span(output_).subspan(sent_, output_end_ - sent_); }
  void sent(std::size_t bytes) noexcept;

  /// Goes as far as the input allows. True once the handshake is over, and the peer's certificate has passed.
  bool shake();
  /// A value that only the two ends of this connection can compute, and only alike from the same `context`.
  Seal seal(std::span<const std::byte> context) const;

  /// Adds one record to the output, and returns how many of `bytes` it holds.
  std::size_t encrypt(std::span<const std::byte> bytes);
  /// Fills `into` as far as whole records have arrived.
  std::size_t decrypt(std::span<std::byte> into);
  /// Adds the message that tells the end of the stream from a cut.
  void end_output();
  /// The peer has sent that message.
  bool input_ended() const noexcept { return input_ended_; }

  /// Once there is one, nothing more is encrypted or decrypted, and the output may hold an alert that tells the peer.
  const std::optional<Error>& failure() const noexcept { return failure_; }

 private:
  /// Several records, so that one system call fetches them.
  using Input = std::array<std::byte, 8 * longest_record>;

  static const BIO_METHOD* method();
  static int bio_read(BIO* bio, char* into, std::size_t size, std::size_t* given);
  static int bio_write(BIO* bio, const char* bytes, std::size_t size, std::size_t* taken);
  static int verify_callback(int passed, X509_STORE_CTX* check);
  static void on_alert(const SSL* ssl, int event, int alert);

  void expect_name(std::string name);
  int record_refusal(int fault, const X509& certificate);
  std::string explain_alert() const;
  /// After a call that did not succeed.
  void record_failure();

  const std::shared_ptr<const Credentials> credentials_;
  const OpenSslPtr<SSL> ssl_;
  std::string name_;  // that the peer's certificate must have; empty for any

  const std::unique_ptr<Input> input_ = std::make_unique_for_overwrite<Input>();
  std::span<const std::byte> unread_;
  std::vector<std::byte> output_;
  std::size_t sent_ = 0;
  std::size_t output_end_ = 0;
  std::uint32_t records_ = 0;

  bool needs_input_ = false;
  bool input_ended_ = false;
  std::optional<int> alert_;  // from the peer
  std::string refusal_;       // of the peer's certificate
  std::optional<Error> failure_;
};

}  // namespace coterie::detail
