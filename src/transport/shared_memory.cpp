#include "transport/shared_memory.hpp"

#include <coterie/memory/mapping.hpp>

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <deque>

#include <fmt/format.h>
#include <asio/posix/stream_descriptor.hpp>

#include "base/fork.hpp"
#include "transport/polled_stream.hpp"
#include "transport/ring.hpp"

namespace coterie::detail {
namespace {

/// The dialler writes to the first ring, and the acceptor to the second.
using Rings = std::array<Ring, 2>;

struct Unmap {
  void operator()(Rings* rings) const noexcept { munmap(rings, sizeof *rings); }
};
using MappedRings = std::unique_ptr<Rings, Unmap>;

[[noreturn]] void cannot(std::string_view what) {
  throw Error(Code::failed_precondition, fmt::format("cannot {}: {}", what, std::system_category().message(errno)));
}

/// Bytes and perhaps a descriptor, as `sendmsg` and `recvmsg` want them.
class DescriptorMessage {
 public:
  explicit DescriptorMessage(std::span<std::byte> bytes) : bytes_{bytes.data(), bytes.size()} {
    message_.msg_iov = &bytes_;
    message_.msg_iovlen = 1;
    message_.msg_control = control_.data();
    message_.msg_controllen = CMSG_LEN(sizeof(int));  // no padding, or a second descriptor would fit
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;
  ~DescriptorMessage() = default;

  bool send(int socket, int descriptor) {
    cmsghdr* header = CMSG_FIRSTHDR(&message_);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
    return std::cmp_equal(sendmsg(socket, &message_, MSG_NOSIGNAL | MSG_DONTWAIT), bytes_.iov_len);
  }

  /// Returns the result of `recvmsg`, and the received file. The file's descriptor is negative if none came, or if this
  /// process has none to spare.
  std::pair<ssize_t, File> receive(int socket) {
    const ssize_t count = recvmsg(socket, &message_, MSG_CMSG_CLOEXEC);
    const cmsghdr* header = count > 0 ? CMSG_FIRSTHDR(&message_) : nullptr;
    int descriptor = -1;
    if (header != nullptr && header->cmsg_type == SCM_RIGHTS && header->cmsg_len >= CMSG_LEN(sizeof descriptor)) {
      std::memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    }
    return {count, File(descriptor)};
  }

 private:
  iovec bytes_;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
  msghdr message_{};
};

/// A stream whose bytes go through two rings. The Unix socket wakes an end that has set its `asleep` flag, carries
/// descriptors, and closes when the peer dies.
class RingStream final : public PolledStream {
 public:
  RingStream(const asio::any_io_executor& executor, File socket, MappedRings rings, Side side, std::string peer)
      : PolledStream(executor),
        socket_(executor),
        rings_(std::move(rings)),
        out_((*rings_)[side == Side::dialler ? 0 : 1]),
        in_((*rings_)[side == Side::dialler ? 1 : 0]),
        peer_(std::move(peer)) {
    asio::error_code error;
    std::ignore = socket_.assign(socket.descriptor(), error);
    if (error) throw Error(Code::failed_precondition, "cannot watch a socket: " + error.message());
    socket.release();
    listen();
  }

  void read(std::span<std::byte> first, std::span<std::byte> /*second*/, std::shared_ptr<Observer> observer) override {
    waiting_->first = first;
    waiting_->reader = std::move(observer);
    schedule_poll();
  }

  bool read_in_place(const std::shared_ptr<Observer>& observer) override {
    read({}, {}, observer);
    return true;
  }

  std::span<const std::byte> peek() noexcept override {
    return !closed_ && reader_.has_bytes() ? reader_.peek() : std::span<const std::byte>();
  }

  void skip(std::size_t bytes) noexcept override {
    reader_.consume(bytes);
    if (!closed_ && reader_.make_room()) wake(in_.writer_asleep);
  }

  std::size_t write(std::span<const std::byte> first, std::span<const std::byte> second,
                    std::error_code& error) override {
    if (closed_ || peer_gone_) {
      error = std::make_error_code(std::errc::broken_pipe);
      return 0;
    }
    const std::size_t written = writer_.write(first, second, busy_streams());
    if (written != 0) wake(out_.reader_asleep);
    return written;
  }

  void await_writable(std::shared_ptr<Observer> observer) override {
    waiting_->writer = std::move(observer);
    schedule_poll();
  }

  void end_writing() override { ::shutdown(socket_.native_handle(), SHUT_WR); }

  void close() override {
    closed_ = true;
    asio::error_code ignored;
    std::ignore = socket_.close(ignored);
    descriptors_.clear();
    schedule_poll();
  }

  std::string peer() const override { return peer_; }

  bool shares_memory() const noexcept override { return true; }

  bool send_descriptor(int descriptor) override {
    std::array bytes{with_descriptor};
    return DescriptorMessage(bytes).send(socket_.native_handle(), descriptor);
  }

  int take_descriptor() override {
    if (descriptors_.empty()) drain_socket();
    if (descriptors_.empty()) return -1;
    const int descriptor = descriptors_.front().release();
    descriptors_.pop_front();
    return descriptor;
  }

 private:
  static constexpr std::byte wake_byte{0};
  static constexpr std::byte with_descriptor{1};

  void wake(std::atomic<std::uint8_t>& asleep) {
    // `fetch_or` is a full barrier between the write to the ring and the read of `asleep`. The sleeper has a matching
    // barrier between setting its flag and its last check of the ring.
    if (asleep.fetch_or(0) == 0 || asleep.exchange(0) == 0) return;
    // If the socket is full, enough wake bytes are on their way already.
    ::send(socket_.native_handle(), &wake_byte, 1, MSG_NOSIGNAL);
  }

  void listen() {
    socket_.async_wait(asio::posix::stream_descriptor::wait_read, [this, waiting = waiting_](const asio::error_code&) {
      if (!waiting->stream_exists || closed_) return;
      drain_socket();
      if (!peer_gone_) listen();
    });
  }

  void drain_socket() {
    constexpr std::size_t most_unclaimed = 1U << 16U;
    std::array<std::byte, 256> bytes{};
    for (bool more = !closed_; more && !peer_gone_;) {
      auto [count, file] = DescriptorMessage(bytes).receive(socket_.native_handle());
      // `recvmsg` stops after a byte that carries a descriptor, so only the last byte can have one.
      const bool has_file = count > 0 && bytes[static_cast<std::size_t>(count) - 1] == with_descriptor;
      peer_gone_ =
          count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR) || descriptors_.size() == most_unclaimed;
      more = has_file || std::cmp_equal(count, bytes.size()) || (count < 0 && errno == EINTR);
      if (has_file) descriptors_.push_back(std::move(file));
    }
    schedule_poll();
  }

  /// Makes sure that `poll` is called soon.
  void schedule_poll() {
    if (polled_ || posted_) return;
    if (std::exchange(asleep_, false)) in_.reader_asleep = out_.writer_asleep = 0;
    if (start_polling(false)) return;
    posted_ = true;
    asio::post(executor_, [this, waiting = waiting_] {
      if (!waiting->stream_exists) return;
      poll();
      if (!waiting->stream_exists) return;
      posted_ = false;
      on_polling_stopped();
    });
  }

  bool can_read() const noexcept { return waiting_->reader && (closed_ || peer_gone_ || reader_.has_bytes()); }
  bool can_write() noexcept { return waiting_->writer && (closed_ || peer_gone_ || writer_.has_room()); }

  bool poll() override {
    std::shared_ptr<Observer> writer;
    if (can_write()) {
      writer = std::move(waiting_->writer);
      writer->on_writable();
    }
    if (!can_read()) return writer != nullptr;
    const std::span<const std::byte> record = closed_ ? std::span<const std::byte>() : reader_.peek();
    const std::span<std::byte> room = waiting_->first;
    const std::size_t count = room.empty() ? record.size() : std::min(record.size(), room.size());
    if (count != 0) {
      // `waiting_->reader` keeps this stream alive through `on_bytes`.
      room.empty() ? waiting_->reader->on_bytes(record) : copy_bytes(room.data(), record.data(), count);
      skip(count);
      if (room.empty()) return true;
    }
    std::error_code error;
    if (closed_) error = std::make_error_code(std::errc::operation_canceled);
    if (count == 0 && reader_.broken()) error = std::make_error_code(std::errc::bad_message);
    const std::shared_ptr<Observer> reader = std::move(waiting_->reader);
    reader->on_read(count, error);
    return true;
  }

  void on_polling_stopped() override {
    polled_ = false;
    asleep_ = true;
    if (waiting_->reader) in_.reader_asleep = 1;
    if (waiting_->writer) out_.writer_asleep = 1;
    if (can_read() || can_write()) schedule_poll();
  }

  asio::posix::stream_descriptor socket_;
  const MappedRings rings_;
  Ring& out_;
  Ring& in_;
  RingWriter writer_{out_};
  RingReader reader_{in_};
  const std::string peer_;
  std::deque<File> descriptors_;
  bool posted_ = false;
  bool asleep_ = false;
  bool peer_gone_ = false;
  bool closed_ = false;
};

File unix_socket() {
  File socket(keep_from_children([] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }));
  if (socket.descriptor() < 0) cannot("make a Unix socket");
  return socket;
}

sockaddr_un abstract_address(const Nonce& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  char* next = fmt::format_to(&address.sun_path[1], "coterie-");
  for (const std::byte byte : name) next = fmt::format_to(next, "{:02x}", std::to_integer<unsigned>(byte));
  return address;
}

/// A peer can change a tensor while it is being read, so share memory only with the same user, who could do worse
/// anyway.
bool is_same_user(const File& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

MappedRings map_rings(const File& file) {
  void* rings = mmap(nullptr, sizeof(Rings), PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
  if (rings == MAP_FAILED) cannot("map the rings");
  madvise(rings, sizeof(Rings), MADV_DONTFORK);
  return MappedRings(static_cast<Rings*>(rings));
}

}  // namespace

File listen_on_host(const Nonce& name) {
  File socket = unix_socket();
  const sockaddr_un address = abstract_address(name);
  constexpr int backlog = 16;
  if (::bind(socket.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket.descriptor(), backlog) != 0) {
    cannot("listen on a Unix socket");
  }
  return socket;
}

std::unique_ptr<Stream> offer_rings(const asio::any_io_executor& executor, const Nonce& name, const Nonce& token,
                                    std::string peer) {
  File socket = unix_socket();
  const sockaddr_un address = abstract_address(name);
  if (::connect(socket.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    cannot("reach the peer on this host and in this network namespace");
  }
  if (!is_same_user(socket)) throw Error(Code::failed_precondition, "the peer belongs to another user");
  const File file(make_memory_file(sizeof(Rings)));
  if (file.descriptor() < 0) cannot("make the rings");
  MappedRings rings = map_rings(file);
  Nonce bytes = token;
  if (!DescriptorMessage(bytes).send(socket.descriptor(), file.descriptor())) cannot("send the rings");
  return std::make_unique<RingStream>(executor, std::move(socket), std::move(rings), Side::dialler, std::move(peer));
}

std::unique_ptr<Stream> take_rings(const asio::any_io_executor& executor, const File& listener, const Nonce& token,
                                   std::string peer) {
  constexpr int most_callers = 32;
  for (int callers = 0; callers < most_callers; ++callers) {
    File socket(keep_from_children(
        [&] { return accept4(listener.descriptor(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); }));
    if (socket.descriptor() < 0) cannot("accept the peer on a Unix socket");
    if (!is_same_user(socket)) continue;
    Nonce bytes{};
    const auto [count, file] = DescriptorMessage(bytes).receive(socket.descriptor());
    if (std::cmp_not_equal(count, bytes.size()) || bytes != token) continue;
    if (!is_safe_to_map(file.descriptor(), sizeof(Rings))) break;
    return std::make_unique<RingStream>(executor, std::move(socket), map_rings(file), Side::acceptor, std::move(peer));
  }
  throw Error(Code::failed_precondition, "the peer's rings did not arrive");
}

}  // namespace coterie::detail
