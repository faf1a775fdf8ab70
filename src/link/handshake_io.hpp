#pragma once

#include <coterie/base/promise.hpp>

#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "transport/tls_engine.hpp"
#include "transport/transport.hpp"

namespace coterie::detail {

/// Reads and writes the handshake's fixed-size messages, as coroutines. It owns the stream and the buffer, so a read
/// that completes after its coroutine was cancelled touches no freed memory.
class HandshakeIo final : public Stream::Observer, public std::enable_shared_from_this<HandshakeIo> {
 public:
  explicit HandshakeIo(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  /// Throws `unavailable` at the first byte that differs from `magic`, without waiting for the rest.
  template <class T>
  Async<T> read(std::span<const std::byte> magic = {}) {
    static_assert(sizeof(T) <= sizeof buffer_);
    co_await fill_buffer(sizeof(T), magic);
    T value;
    std::memcpy(&value, buffer_.data(), sizeof value);
    co_return value;
  }

  template <class T>
  Async<> write(T value) {
    co_await write_all(std::as_bytes(std::span(&value, 1)));
  }

  /// Runs the TLS handshake, after which `read` and `write` go through TLS. Returns the channel binding of `hellos`.
  Async<TlsEngine::ChannelBinding> start_tls(std::unique_ptr<TlsEngine> engine, std::vector<std::byte> hellos);

  std::unique_ptr<Stream> release() noexcept { return std::move(stream_); }
  void close() {
    if (stream_) stream_->close();
  }
  const Stream& stream() const noexcept { return *stream_; }

 private:
  Async<> fill_buffer(std::size_t size, std::span<const std::byte> magic);
  Async<std::size_t> read_some(std::span<std::byte> into);
  Async<> write_all(std::span<const std::byte> rest);
  Async<> send_alert();

  void on_read(std::size_t bytes, std::error_code error) override;
  void on_writable() override { waiter_.set(); }

  std::unique_ptr<TlsEngine> starting_tls_;
  TlsEngine* tls_ = nullptr;  // owned by `starting_tls_` during the TLS handshake, and then by `stream_`
  std::unique_ptr<Stream> stream_;
  std::array<std::byte, 48> buffer_{};
  Promise<std::size_t> waiter_;
};

}  // namespace coterie::detail
