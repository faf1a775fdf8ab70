#pragma once

// Blocking sockets on 127.0.0.1, to stand for a peer that misbehaves or a link that is slow.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

inline std::string port_of(const std::string& address) { return address.substr(address.rfind(':') + 1); }

class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  /// Holds a port, a free one by default, at which dials are refused. A server may still listen there.
  static Socket reserve(const std::string& address = ":0") {
    Socket socket = open();
    const sockaddr_in place = loopback(address);
    if (bind(socket.descriptor_, reinterpret_cast<const sockaddr*>(&place), sizeof place) != 0) {
      throw std::runtime_error("cannot bind " + address);
    }
    return socket;
  }
  /// Dials succeed, and meet silence until they are accepted.
  static Socket listen() {
    Socket socket = reserve();
    if (::listen(socket.descriptor_, SOMAXCONN) != 0) throw std::runtime_error("cannot listen");
    return socket;
  }
  /// If it is refused, the first read finds the end.
  static Socket dial(const std::string& address) {
    Socket socket = open();
    const sockaddr_in place = loopback(address);
    if (connect(socket.descriptor_, reinterpret_cast<const sockaddr*>(&place), sizeof place) != 0) return {};
    return socket;
  }
  Socket accept() const { return Socket(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC)); }

  std::string address() const {
    sockaddr_in place{};
    socklen_t length = sizeof place;
    getsockname(descriptor_, reinterpret_cast<sockaddr*>(&place), &length);
    return "127.0.0.1:" + std::to_string(ntohs(place.sin_port));
  }

  bool readable(std::chrono::milliseconds wait) const {
    pollfd wanted{descriptor_, POLLIN, 0};
    return descriptor_ < 0 || poll(&wanted, 1, static_cast<int>(wait.count())) == 1;
  }
  /// Empty at the end of the stream.
  std::string read() const {
    std::string bytes(32U << 10U, '\0');
    const ssize_t got = recv(descriptor_, bytes.data(), bytes.size(), 0);
    bytes.resize(got > 0 ? static_cast<std::size_t>(got) : 0);
    return bytes;
  }
  bool write(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (written < 0) return false;
      bytes.remove_prefix(static_cast<std::size_t>(written));
    }
    return true;
  }
  /// Reads until the peer hangs up. False if it stays silent for a minute instead.
  bool hung_up() const {
    while (readable(std::chrono::minutes(1))) {
      if (read().empty()) return true;
    }
    return false;
  }
  void shut_down(int how = SHUT_RDWR) const { shutdown(descriptor_, how); }

 private:
  explicit Socket(int descriptor) : descriptor_(descriptor) {
    const int yes = 1;
    setsockopt(descriptor_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    // What the kernel has buffered cannot be overtaken.
    const int buffer = 128 << 10;
    setsockopt(descriptor_, SOL_SOCKET, SO_RCVBUF, &buffer, sizeof buffer);
  }

  static Socket open() { return Socket(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)); }
  static sockaddr_in loopback(const std::string& address) {
    sockaddr_in place{};
    place.sin_family = AF_INET;
    place.sin_port = htons(static_cast<std::uint16_t>(std::stoi(port_of(address))));
    place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return place;
  }

  int descriptor_ = -1;
};

/// Passes connections on to a server on 127.0.0.1.
class Proxy {
 public:
  enum class Pace : std::uint8_t {
    fast,
    slow,     ///< at most 4 MB/s each way
    stalled,  ///< nothing passes, not even the end of a stream
  };

  explicit Proxy(std::string target) : target_(std::move(target)), accepting_([this] { accept_all(); }) {}
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() {
    ending_ = true;
    accepting_.join();
    pace_ = Pace::fast;
    for (std::size_t i = 0; i < connections(); ++i) cut(i);
    connections_.clear();
  }

  std::string address() const { return listener_.address(); }
  void set(Pace pace) { pace_ = pace; }
  /// Hangs up on new connections at once.
  void refuse(bool refusing) { refusing_ = refusing; }

  /// How many have been passed on so far.
  std::size_t connections() const {
    const std::lock_guard lock(mutex_);
    return connections_.size();
  }
  void cut(std::size_t connection) {
    const std::lock_guard lock(mutex_);
    const Connection& both = *std::next(connections_.begin(), static_cast<std::ptrdiff_t>(connection));
    both.near.shut_down();
    both.far.shut_down();
  }
  /// The first bytes that passed, in either direction.
  std::string transcript() const {
    const std::lock_guard lock(mutex_);
    return transcript_;
  }

 private:
  struct Connection {
    Socket near, far;
    std::jthread out{}, back{};
  };

  void accept_all() {
    while (!ending_) {
      if (!listener_.readable(std::chrono::milliseconds(10))) continue;
      Socket near = listener_.accept();
      if (refusing_) continue;
      const std::lock_guard lock(mutex_);
      Connection& both = connections_.emplace_back(Connection{std::move(near), Socket::dial(target_)});
      both.out = std::jthread([this, &both] { pump(both.near, both.far); });
      both.back = std::jthread([this, &both] { pump(both.far, both.near); });
    }
  }

  void pump(const Socket& from, const Socket& to) {
    for (;;) {
      const std::string bytes = from.read();
      while (pace_ == Pace::stalled) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (pace_ == Pace::slow) std::this_thread::sleep_for(std::chrono::microseconds(bytes.size() / 4));
      if (const std::lock_guard lock(mutex_); transcript_.size() < (1U << 20U)) transcript_ += bytes;
      if (bytes.empty() || !to.write(bytes)) return to.shut_down(SHUT_WR);
    }
  }

  const std::string target_;
  const Socket listener_ = Socket::listen();
  std::atomic<Pace> pace_{Pace::fast};
  std::atomic<bool> refusing_{false};
  std::atomic<bool> ending_{false};
  mutable std::mutex mutex_;
  std::list<Connection> connections_;
  std::string transcript_;
  std::thread accepting_;
};
