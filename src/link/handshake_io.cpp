#include "link/handshake_io.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>

#include "transport/tls_stream.hpp"

namespace coterie::detail {

Async<> HandshakeIo::fill_buffer(std::size_t size, std::span<const std::byte> magic) {
  for (std::size_t got = 0; got < size;) {
    got += co_await read_some(std::span(buffer_).subspan(got, size - got));
    if (!std::equal(magic.data(), magic.data() + std::min(got, magic.size()), buffer_.data()))
      throw Error(Code::unavailable, "the peer does not speak Coterie's protocol");
  }
}

Async<TlsEngine::ChannelBinding> HandshakeIo::start_tls(std::unique_ptr<TlsEngine> engine,
                                                        std::vector<std::byte> hellos) {
  tls_ = engine.get();
  starting_tls_ = std::move(engine);
  for (;;) {
    const bool done = tls_->handshake();
    if (tls_->failure()) {
      co_await attempt(within(Duration(0.5), send_alert()));
      throw Error(*tls_->failure());
    }
    co_await write_all(tls_->output());
    tls_->sent(tls_->output().size());
    if (done) break;
    const std::size_t count = co_await read_some(tls_->input_buffer());
    tls_->received(count);
  }
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  stream_ = make_tls_stream(executor, std::move(stream_), std::move(starting_tls_));
  co_return tls_->channel_binding(hellos);
}

Async<std::size_t> HandshakeIo::read_some(std::span<std::byte> into) {
  const Future<std::size_t> arrived;
  waiter_ = arrived.promise();
  stream_->read(into, {}, shared_from_this());
  co_return co_await arrived.get();
}

Async<> HandshakeIo::write_all(std::span<const std::byte> rest) {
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
Async<> HandshakeIo::send_alert() {
  co_await write_all(tls_->output());
  stream_->end_writing();
  for (;;) co_await read_some(tls_->input_buffer());
}

void HandshakeIo::on_read(std::size_t bytes, std::error_code error) {
  if (bytes != 0) {
    waiter_.set(bytes);
  } else if (tls_ != nullptr && tls_->failure()) {
    waiter_.fail(*tls_->failure());
  } else {
    waiter_.fail(Error(Code::unavailable,
                       "the connection ended during the handshake" + (error ? ": " + error.message() : std::string())));
  }
}

}  // namespace coterie::detail
