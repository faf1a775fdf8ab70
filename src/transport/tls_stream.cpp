#include "transport/tls_stream.hpp"

#include <utility>

namespace coterie::detail {
namespace {

class TlsErrorCategory final : public std::error_category {
 public:
  static std::error_code truncated() noexcept { return code(1); }
  static std::error_code damaged() noexcept { return code(2); }

  const char* name() const noexcept override { return "coterie.tls"; }
  std::string message(int value) const override {
    return value == truncated().value() ? "it ended without TLS's closing message"
                                        : "a TLS record was damaged or forged";
  }

 private:
  static std::error_code code(int value) noexcept {
    static const TlsErrorCategory category;
    return {value, category};
  }
};

/// Observers own their stream, so a `TlsStream` must not own its observers. The pending operation owns them, and the
/// loop owns that operation.
class TlsStream final : public Stream, private Stream::Observer {
 public:
  TlsStream(asio::any_io_executor executor, std::unique_ptr<Stream> inner, std::unique_ptr<TlsEngine> engine)
      : executor_(std::move(executor)), engine_(std::move(engine)), inner_(std::move(inner)) {}
  TlsStream(const TlsStream&) = delete;
  TlsStream& operator=(const TlsStream&) = delete;
  ~TlsStream() override {
    if (const auto wait = wait_.lock()) wait->stream = nullptr;
  }

  void read(std::span<std::byte> first, std::span<std::byte> second,
            std::shared_ptr<Stream::Observer> observer) override {
    first_ = first;
    second_ = second;
    reader_ = observer;
    if (!read_error_ && !engine_->failure() && !engine_->input_ended() && !engine_->input_left()) {
      return fetch(observer);
    }
    asio::post(executor_, [this, observer = std::move(observer)] { deliver(); });
  }

  std::size_t write(std::span<const std::byte> first, std::span<const std::byte> second,
                    std::error_code& error) override {
    if (ending_ && !write_error_) write_error_ = std::make_error_code(std::errc::broken_pipe);
    std::size_t taken = 0;
    while (!write_error_ && !blocked_ && !(first.empty() && second.empty())) {
      while (engine_->output().size() < batch && !engine_->failure() && !(first.empty() && second.empty())) {
        std::span<const std::byte>& part = first.empty() ? second : first;
        const std::size_t count = engine_->encrypt(part);
        part = part.subspan(count);
        taken += count;
      }
      send();
      if (engine_->failure()) write_error_ = TlsErrorCategory::damaged();
    }
    error = write_error_;
    return error ? 0 : taken;
  }

  void await_writable(std::shared_ptr<Stream::Observer> observer) override {
    if (!blocked_) block();
    if (const auto wait = wait_.lock()) wait->writer = std::move(observer);
  }

  void end_writing() override {
    if (std::exchange(ending_, true) || write_error_) return;
    engine_->end_output();
    send();
  }

  void close() override {
    read_error_ = write_error_ = std::make_error_code(std::errc::operation_canceled);
    closed_ = true;
    inner_->close();
  }

  std::string peer() const override { return inner_->peer(); }
  std::pair<std::uint16_t, std::uint16_t> ports() const override { return inner_->ports(); }
  std::string own_host() const override { return inner_->own_host(); }
  bool delivered() const override { return !blocked_ && inner_->delivered(); }
  bool host_is_gone() const override { return inner_->host_is_gone(); }
  bool encrypts() const noexcept override { return true; }

 private:
  /// How many bytes are encrypted for one system call. The peer decrypts one batch while this end encrypts the next.
  static constexpr std::size_t batch = 4 * TlsEngine::longest_record;

  /// A wait for room in `inner_`. The wait goes on even with no `writer`, since ciphertext that was accepted must
  /// drain.
  struct Wait final : Stream::Observer {
    void on_read(std::size_t /*bytes*/, std::error_code /*error*/) override {}
    void on_writable() override {
      if (stream != nullptr) stream->unblock(std::move(writer));
    }

    TlsStream* stream = nullptr;
    std::shared_ptr<Stream::Observer> writer;
  };

  void fetch(const std::shared_ptr<Stream::Observer>& reader) {
    inner_->read(engine_->input_buffer(), {},
                 std::shared_ptr<Stream::Observer>(reader, static_cast<Stream::Observer*>(this)));
  }

  void on_read(std::size_t bytes, std::error_code error) override {
    engine_->received(bytes);
    if (bytes == 0 && !read_error_) read_error_ = error ? error : TlsErrorCategory::truncated();
    deliver();
  }
  void on_writable() override {}

  void deliver() {
    const std::shared_ptr<Stream::Observer> reader = reader_.lock();
    if (closed_) return reader->on_read(0, read_error_);
    std::size_t count = engine_->decrypt(first_);
    if (count == first_.size()) count += engine_->decrypt(second_);
    if (!engine_->output().empty()) send();  // the output is an alert for the peer
    if (count != 0 || engine_->input_ended()) return reader->on_read(count, {});
    if (engine_->failure()) return reader->on_read(0, TlsErrorCategory::damaged());
    if (read_error_) return reader->on_read(0, read_error_);
    fetch(reader);
  }

  void send() {
    if (blocked_ || write_error_) return;
    if (!engine_->output().empty()) engine_->sent(inner_->write(engine_->output(), {}, write_error_));
    if (write_error_) return;
    if (!engine_->output().empty()) return block();
    if (ending_) inner_->end_writing();
  }

  void block() {
    const auto wait = std::make_shared<Wait>();
    wait->stream = this;
    wait_ = wait;
    blocked_ = true;
    inner_->await_writable(wait);
  }

  void unblock(std::shared_ptr<Stream::Observer> writer) {
    blocked_ = false;
    send();
    if (writer && blocked_) return await_writable(std::move(writer));
    if (writer) writer->on_writable();
  }

  const asio::any_io_executor executor_;
  const std::unique_ptr<TlsEngine> engine_;
  const std::unique_ptr<Stream> inner_;

  std::weak_ptr<Stream::Observer> reader_;
  std::span<std::byte> first_;
  std::span<std::byte> second_;
  std::error_code read_error_;

  std::weak_ptr<Wait> wait_;
  std::error_code write_error_;
  bool blocked_ = false;
  bool ending_ = false;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Stream> make_tls_stream(asio::any_io_executor executor, std::unique_ptr<Stream> inner,
                                        std::unique_ptr<TlsEngine> engine) {
  return std::make_unique<TlsStream>(std::move(executor), std::move(inner), std::move(engine));
}

}  // namespace coterie::detail
