#include <coterie/base/async.hpp>

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>

#include <fmt/format.h>
#include <asio/redirect_error.hpp>

#include "base/file.hpp"
#include "base/fork.hpp"
#include "base/refuse.hpp"
#include "transport/polled_stream.hpp"
#include "transport/resolve.hpp"
#include "transport/transport.hpp"

namespace coterie::detail {
namespace {

using asio::ip::tcp;

std::string last_error() { return std::system_category().message(errno); }

/// An IPv4 peer of a socket that listens on both families has an IPv6 address made from its own.
asio::ip::address unmapped(const asio::ip::address& address) {
  if (!address.is_v6() || !address.to_v6().is_v4_mapped()) return address;
  return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6());
}

Address address_of(const tcp::endpoint& endpoint) {
  return {unmapped(endpoint.address()).to_string(), endpoint.port()};
}

void set_option(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof value);
}

/// Sockets are made here, not by Asio, so that they are closed on exec from their first moment.
constexpr int socket_flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

int open_socket(const tcp& protocol) {
  return keep_from_children([&] { return ::socket(protocol.family(), SOCK_STREAM | socket_flags, 0); });
}

template <class Socket>
Socket wrap(const asio::any_io_executor& executor, const tcp& protocol, int descriptor) {
  if (rlimit limit{}; descriptor < 0 && errno == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    refuse<Code::resource_exhausted>(
        "Too many open files: this process has all {} that it may; raise that by ulimit -n", limit.rlim_cur);
  }
  if (descriptor < 0) throw Error(Code::unavailable, last_error());
  try {
    return Socket(executor, protocol, descriptor);
  } catch (const asio::system_error& error) {
    ::close(descriptor);
    throw Error(Code::unavailable, error.code().message());
  }
}

class TcpStream final : public PolledStream {
 public:
  TcpStream(tcp::socket socket, const tcp::endpoint& peer)
      : PolledStream(socket.get_executor()), socket_(std::move(socket)), peer_(peer) {
    const int descriptor = socket_.native_handle();
    set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
    // Keep bulk data in the link's queue, where a small message can pass it, and out of the kernel's send buffer.
    set_option(descriptor, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 128 << 10);
    // On loopback, keep bulk data out of the receive buffer too. A real network needs the kernel's larger default to
    // stay full.
    if (unmapped(peer.address()).is_loopback()) set_option(descriptor, SOL_SOCKET, SO_RCVBUF, 512 << 10);
    // TCP keepalive finds a dead host in about two minutes, but only on an idle link: see `host_is_gone`.
    set_option(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPCNT, 6);
  }

  void read(std::span<std::byte> first, std::span<std::byte> second, std::shared_ptr<Observer> observer) override {
    waiting_->first = first;
    waiting_->second = second;
    waiting_->reader = std::move(observer);
    if (!socket_.is_open() || !start_polling(true)) on_polling_stopped();
  }

  std::size_t read_now(std::span<std::byte> first, std::span<std::byte> second) override {
    return static_cast<std::size_t>(std::max<ssize_t>(receive(first, second), 0));
  }

  std::size_t write(std::span<const std::byte> first, std::span<const std::byte> second,
                    std::error_code& error) override {
    // NOLINTBEGIN(cppcoreguidelines-pro-type-const-cast): iovec serves both directions.
    std::array pieces{iovec{const_cast<std::byte*>(first.data()), first.size()},
                      iovec{const_cast<std::byte*>(second.data()), second.size()}};
    // NOLINTEND(cppcoreguidelines-pro-type-const-cast)
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.size();
    const int descriptor = socket_.native_handle();
    const ssize_t written = second.empty() ? ::send(descriptor, first.data(), first.size(), MSG_NOSIGNAL)
                                           : ::sendmsg(descriptor, &message, MSG_NOSIGNAL);
    if (written >= 0) return static_cast<std::size_t>(written);
    if (errno != EAGAIN && errno != EINTR) error.assign(errno, std::system_category());
    return 0;
  }

  void await_writable(std::shared_ptr<Observer> observer) override {
    socket_.async_wait(tcp::socket::wait_write,
                       [observer = std::move(observer)](const asio::error_code&) { observer->on_writable(); });
  }

  void end_writing() override { ::shutdown(socket_.native_handle(), SHUT_WR); }

  void close() override {
    asio::error_code ignored;
    std::ignore = socket_.close(ignored);
    stop_polling();
    on_polling_stopped();
  }

  std::string peer() const override { return address_of(peer_).str(); }

  std::pair<std::uint16_t, std::uint16_t> ports() const override {
    asio::error_code ignored;
    return {socket_.local_endpoint(ignored).port(), peer_.port()};
  }

  std::string own_host() const override {
    asio::error_code ignored;
    return address_of(socket_.local_endpoint(ignored)).host;
  }

  bool delivered() const override {
    int unacknowledged = 0;
    return ioctl(socket_.native_handle(), SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0;
  }

  /// With bytes in flight the kernel would try for a quarter of an hour. `TCP_USER_TIMEOUT` is no remedy: it also ends
  /// the connection of a live reader that stalls, whose host answers every probe of its window.
  bool host_is_gone() const override {
    constexpr std::uint32_t two_minutes = 120'000;
    tcp_info state{};
    socklen_t length = sizeof state;
    return getsockopt(socket_.native_handle(), IPPROTO_TCP, TCP_INFO, &state, &length) == 0 &&
           std::min(state.tcpi_last_ack_recv, state.tcpi_last_data_recv) >= two_minutes &&
           (state.tcpi_retransmits >= 3 || state.tcpi_probes >= 2);
  }

 private:
  ssize_t receive(std::span<std::byte> first, std::span<std::byte> second) {
    if (second.empty()) return ::recv(socket_.native_handle(), first.data(), first.size(), 0);
    std::array pieces{iovec{first.data(), first.size()}, iovec{second.data(), second.size()}};
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.size();
    return ::recvmsg(socket_.native_handle(), &message, 0);
  }

  /// Polls by reading, which costs no more than asking whether there is something to read.
  bool poll() override {
    Waiting& waiting = *waiting_;
    if (!waiting.reader) return false;
    const ssize_t count = receive(waiting.first, waiting.second);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    const std::error_code error(count < 0 ? errno : 0, std::system_category());
    const std::shared_ptr<Observer> reader = std::move(waiting.reader);
    reader->on_read(count < 0 ? 0 : static_cast<std::size_t>(count), error);
    return true;
  }

  void on_polling_stopped() override {
    polled_ = false;
    Waiting& waiting = *waiting_;
    if (!waiting.reader) return;
    auto on_read = [reader = std::move(waiting.reader)](const asio::error_code& error, std::size_t bytes) {
      reader->on_read(bytes, error == asio::error::eof ? std::error_code() : error);
    };
    const std::array buffers{asio::buffer(waiting.first.data(), waiting.first.size()),
                             asio::buffer(waiting.second.data(), waiting.second.size())};
    socket_.async_read_some(buffers, std::move(on_read));
  }

  mutable tcp::socket socket_;  // Asio's `native_handle` is not const
  tcp::endpoint peer_;
};

class TcpListener final : public Listener {
 public:
  explicit TcpListener(tcp::acceptor acceptor) : acceptor_(std::move(acceptor)), bound_(acceptor_.local_endpoint()) {}

  Address address() const override { return address_of(bound_); }

  Async<std::unique_ptr<Stream>> accept() override {
    for (;;) {
      asio::error_code error;
      co_await acceptor_.async_wait(tcp::acceptor::wait_read, asio::redirect_error(asio::use_awaitable, error));
      if (error)
        throw Error(error == asio::error::operation_aborted ? Code::cancelled : Code::unavailable, error.message());
      tcp::endpoint peer;
      auto length = static_cast<socklen_t>(peer.capacity());
      const int descriptor =
          keep_from_children([&] { return accept4(acceptor_.native_handle(), peer.data(), &length, socket_flags); });
      if (descriptor < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) continue;
      co_return std::make_unique<TcpStream>(wrap<tcp::socket>(acceptor_.get_executor(), bound_.protocol(), descriptor),
                                            peer);
    }
  }

  void turn_away(std::span<const std::byte> bytes) override {
    spare_.reset();
    for (int callers = 0; callers < SOMAXCONN; ++callers) {
      const File caller(accept4(acceptor_.native_handle(), nullptr, nullptr, socket_flags));
      if (caller.descriptor() < 0) break;
      std::array<std::byte, 256> unread{};  // which would make the close a reset
      ::recv(caller.descriptor(), unread.data(), unread.size(), 0);
      ::send(caller.descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    }
    spare_.emplace(open_spare());
  }

  void close() override {
    asio::error_code ignored;
    std::ignore = acceptor_.close(ignored);
    spare_.reset();
  }

 private:
  static int open_spare() noexcept { return ::open("/", O_PATH | O_CLOEXEC); }

  /// Holds a descriptor's place for `turn_away`.
  std::optional<File> spare_{open_spare()};
  tcp::acceptor acceptor_;
  tcp::endpoint bound_;
};

Async<std::unique_ptr<Stream>> connect_to(tcp::endpoint endpoint) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  const tcp protocol = endpoint.protocol();
  auto socket = wrap<tcp::socket>(executor, protocol, open_socket(protocol));
  // SO_REUSEADDR lets a server take this socket's port while it lingers after its close.
  set_option(socket.native_handle(), SOL_SOCKET, SO_REUSEADDR, 1);
  asio::error_code error;
  co_await socket.async_connect(endpoint, asio::redirect_error(asio::use_awaitable, error));
  // A socket that dials a free local port can be given that very port as its own, and then connects to itself.
  if (!error && socket.local_endpoint(error) == endpoint) error = asio::error::connection_refused;
  if (error)
    throw Error(error == asio::error::operation_aborted ? Code::cancelled : Code::unavailable, error.message());
  co_return std::make_unique<TcpStream>(std::move(socket), endpoint);
}

std::unique_ptr<Listener> listen_on(const asio::any_io_executor& executor, const tcp::endpoint& endpoint) {
  const tcp protocol = endpoint.protocol();
  auto acceptor = wrap<tcp::acceptor>(executor, protocol, open_socket(protocol));
  const int descriptor = acceptor.native_handle();
  set_option(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
  if (protocol == tcp::v6()) set_option(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(descriptor, endpoint.data(), static_cast<socklen_t>(endpoint.size())) == 0 &&
      ::listen(descriptor, SOMAXCONN) == 0) {
    return std::make_unique<TcpListener>(std::move(acceptor));
  }
  if (errno == EADDRINUSE) throw Error(Code::already_exists, fmt::format("port {} is taken", endpoint.port()));
  const Code code = errno == EACCES ? Code::permission_denied : Code::unavailable;
  throw Error(code, last_error());
}

class TcpNetwork final : public Network {
 public:
  Async<std::unique_ptr<Stream>> dial(Address address) override {
    // An address that drops packets must not keep the name's other addresses from being tried.
    constexpr Duration timeout_per_endpoint{2.0};
    const std::vector<tcp::endpoint> endpoints = co_await resolve(address);
    for (std::size_t i = 0; i + 1 < endpoints.size(); ++i) {
      Result<std::unique_ptr<Stream>> stream = co_await attempt(within(timeout_per_endpoint, connect_to(endpoints[i])));
      if (stream) co_return std::move(stream).value();
    }
    co_return co_await connect_to(endpoints.back());
  }

  Async<std::unique_ptr<Listener>> listen(Address address, bool beyond_loopback) override {
    const asio::any_io_executor executor = co_await asio::this_coro::executor;
    std::vector<tcp::endpoint> endpoints = co_await resolve(address);
    if (address.host == "::") endpoints.emplace_back(tcp::v4(), address.port);  // for a kernel without IPv6
    for (std::size_t i = 0;; ++i) {
      if (!beyond_loopback && !endpoints[i].address().is_loopback()) {
        throw Error(Code::permission_denied,
                    fmt::format("{} is no loopback address, so anyone who reaches it could run ops: give the server a "
                                "shared secret or TLS, or say 'insecure'",
                                address.str()));
      }
      try {
        co_return listen_on(executor, endpoints[i]);
      } catch (const Error& error) {
        if (error.code() == Code::unavailable && i + 1 < endpoints.size()) continue;
        throw Error(error.code(), fmt::format("cannot listen on {}: {}", address.str(), error.message()));
      }
    }
  }

  std::string host() override {
    // Unlike the host's name, the kernel's boot id is the same in all its containers and differs between clones.
    std::string id;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
    return id;
  }

  std::uint64_t locality() override {
    struct stat network_namespace{};
    ::stat("/proc/self/ns/net", &network_namespace);
    return Network::locality() ^ network_namespace.st_ino;
  }
};

}  // namespace

std::shared_ptr<Network> tcp_network() { return std::make_shared<TcpNetwork>(); }

}  // namespace coterie::detail
