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

/// One end of a TLS connection, without I/O: ciphertext comes in through `input_buffer`, and goes out through `output`.
class TlsEngine {
 public:
  static constexpr std::size_t longest_record = 16U << 10U;
  /// Keys are updated far below the number of records that one AES-GCM key may protect, which a busy link would reach
  /// within minutes.
  static constexpr std::uint32_t records_per_key = 1U << 16U;

  using ChannelBinding = std::array<unsigned char, 32>;

  /// If `dialled_host` is given, this is the end that dialled.
  TlsEngine(std::shared_ptr<const Credentials> credentials, const std::optional<std::string>& dialled_host);
  TlsEngine(const TlsEngine&) = delete;
  TlsEngine& operator=(const TlsEngine&) = delete;
  ~TlsEngine() = default;

  /// The buffer to read the next ciphertext into. Use it only while `input_left` is false.
  std::span<std::byte> input_buffer() noexcept { return *input_; }
  void received(std::size_t bytes) noexcept { unread_ = input_buffer().first(bytes); }
  /// Whether `decrypt` has something to work on.
  bool input_left() const noexcept;

  /// The ciphertext that is still to be sent.
  std::span<const std::byte> output() const noexcept { return std::span(output_).subspan(sent_, output_end_ - sent_); }
  void sent(std::size_t bytes) noexcept;

  /// Advances the handshake as far as the input allows. Returns true once the handshake is over, and the peer's
  /// certificate has passed.
  bool handshake();
  /// Exports keying material: a value that only the two ends of this connection can compute, and on which they agree
  /// only if they give the same `context`.
  ChannelBinding channel_binding(std::span<const std::byte> context) const;

  /// Adds one record to the output, and returns how many of `bytes` it holds.
  std::size_t encrypt(std::span<const std::byte> bytes);
  /// Fills `into` as far as whole records have arrived.
  std::size_t decrypt(std::span<std::byte> into);
  /// Adds TLS's close_notify to the output, by which the peer tells the end of the stream from a cut connection.
  void end_output();
  /// Whether the peer has sent close_notify.
  bool input_ended() const noexcept { return input_ended_; }

  /// The connection's error, if any. After an error nothing more is encrypted or decrypted, and the output may hold an
  /// alert that tells the peer.
  const std::optional<Error>& failure() const noexcept { return failure_; }

 private:
  /// The input buffer holds several records, so that one system call fetches them.
  using Input = std::array<std::byte, 8 * longest_record>;

  static const BIO_METHOD* method();
  static int bio_read(BIO* bio, char* into, std::size_t size, std::size_t* given);
  static int bio_write(BIO* bio, const char* bytes, std::size_t size, std::size_t* taken);
  static int verify_callback(int passed, X509_STORE_CTX* check);
  static void on_alert(const SSL* ssl, int event, int alert);

  void expect_name(std::string name);
  int record_refusal(int fault, const X509& certificate);
  std::string explain_alert() const;
  /// Sets `failure_` after an OpenSSL call did not succeed, unless the call only needs more input or the input has
  /// ended.
  void record_failure();

  const std::shared_ptr<const Credentials> credentials_;
  const OpenSslPtr<SSL> ssl_;
  std::string name_;  // the name that the peer's certificate must have; empty for any

  const std::unique_ptr<Input> input_ = std::make_unique_for_overwrite<Input>();
  std::span<const std::byte> unread_;
  std::vector<std::byte> output_;
  std::size_t sent_ = 0;
  std::size_t output_end_ = 0;
  std::uint32_t records_ = 0;

  bool needs_input_ = false;
  bool input_ended_ = false;
  std::optional<int> alert_;  // the alert that the peer sent
  std::string refusal_;       // why the peer's certificate was refused
  std::optional<Error> failure_;
};

}  // namespace coterie::detail
