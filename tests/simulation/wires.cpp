#include "simulation/wires.hpp"

#include <coterie/base/promise.hpp>

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include <fmt/format.h>

#include "base/file.hpp"
#include "transport/polled_stream.hpp"

namespace simulation {

using ObserverPtr = std::shared_ptr<co::detail::Stream::Observer>;
using StreamPtr = std::unique_ptr<co::detail::Stream>;

/// One end of a connection.
struct Wires::Socket : std::enable_shared_from_this<Socket> {
  bool can_read() const { return reader && (closed || was_reset || input_ended || consumed < arrived); }
  bool polls_reads() const { return polled && !closed; }
  /// A loop polls a ring for room, but leaves that to the kernel for TCP.
  bool polls_writes() const { return polls_reads() && shares_memory; }

  Host host = 0;
  Host remote = 0;
  std::shared_ptr<Process> process;
  std::weak_ptr<Socket> peer;

  /// What the peer has written, of which `arrived` bytes have got here and `consumed` have been read.
  std::vector<std::byte> input;
  std::size_t arrived = 0;
  std::size_t consumed = 0;
  /// Bytes written here that the peer is not known to have read.
  std::size_t unread = 0;
  Time last_arrival{};

  std::span<std::byte> first, second;
  ObserverPtr reader, writer;
  bool polled = false;

  bool shares_memory = false;
  /// What the peer has sent and this end has yet to take. One that was lost on the way is negative.
  std::deque<co::detail::File> descriptors;

  bool input_ended = false;
  bool output_ended = false;
  /// Nothing more gets here, though this end may not know it yet.
  bool severed = false;
  bool was_reset = false;
  bool closed = false;
};

struct Wires::Port {
  Host host = 0;
  co::detail::Address bound;
  std::deque<std::shared_ptr<Socket>> backlog;
  co::detail::Promise<> acceptor;
  bool closed = false;
};

class Wires::Stream final : public co::detail::PolledStream {
 public:
  Stream(Wires& wires, std::shared_ptr<Socket> socket)
      : PolledStream(socket->process->executor()), wires_(wires), socket_(std::move(socket)) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override { wires_.close(*socket_); }

  void read(std::span<std::byte> first, std::span<std::byte> second, ObserverPtr observer) override {
    if (socket_->reader || first.empty()) wires_.world_.fail("a read has no room, or overlaps another");
    socket_->first = first;
    socket_->second = second;
    socket_->reader = std::move(observer);
    ask_to_be_polled();
    wires_.notify(*socket_);
  }

  std::size_t read_now(std::span<std::byte> first, std::span<std::byte> second) override {
    if (socket_->reader) wires_.world_.fail("a read overlaps another");
    return wires_.read_arrived(*socket_, first, second);
  }

  std::size_t write(std::span<const std::byte> first, std::span<const std::byte> second,
                    std::error_code& error) override {
    if (!socket_->closed && !socket_->was_reset && !socket_->output_ended) return wires_.write(*socket_, first, second);
    error = std::make_error_code(std::errc::broken_pipe);
    return 0;
  }

  void await_writable(ObserverPtr observer) override {
    socket_->writer = std::move(observer);
    if (socket_->shares_memory) ask_to_be_polled();
    wires_.notify(*socket_);
  }

  void end_writing() override {
    if (socket_->closed || std::exchange(socket_->output_ended, true)) return;
    wires_.send(*socket_, [](Socket& peer) { peer.input_ended = !peer.severed; });
  }

  void close() override {
    stop_polling();
    wires_.close(*socket_);
  }

  std::string peer() const override { return address_of(socket_->remote); }

  bool delivered() const override {
    const std::shared_ptr<Socket> peer = socket_->peer.lock();
    return !peer || socket_->closed || socket_->was_reset || peer->arrived == peer->input.size();
  }

  bool shares_memory() const noexcept override { return socket_->shares_memory; }
  bool send_descriptor(int descriptor) override { return wires_.send_descriptor(*socket_, descriptor); }
  int take_descriptor() override { return wires_.take_descriptor(*socket_); }

 private:
  void ask_to_be_polled() { socket_->polled = !socket_->closed && start_polling(!socket_->shares_memory); }

  bool poll() override { return wires_.poll(*socket_); }

  void on_polling_stopped() override {
    polled_ = socket_->polled = false;
    wires_.notify(*socket_);
  }

  Wires& wires_;
  std::shared_ptr<Socket> socket_;
};

class Wires::Listener final : public co::detail::Listener {
 public:
  Listener(Wires& wires, std::shared_ptr<Port> port) : wires_(wires), port_(std::move(port)) {}
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() override { wires_.close(*port_); }

  co::detail::Address address() const override { return port_->bound; }
  co::Async<StreamPtr> accept() override { return accept_on(&wires_, port_); }
  void close() override { wires_.close(*port_); }

 private:
  static co::Async<StreamPtr> accept_on(Wires* wires, std::shared_ptr<Port> port) {
    while (port->backlog.empty()) {
      if (port->closed) throw co::Error(co::Code::unavailable, "the listener was closed");
      const co::detail::Future<> knock;
      port->acceptor = knock.promise();
      co_await knock.get();
    }
    StreamPtr stream = std::make_unique<Stream>(*wires, port->backlog.front());
    port->backlog.pop_front();
    co_return stream;
  }

  Wires& wires_;
  std::shared_ptr<Port> port_;
};

class Wires::Network final : public co::detail::Network {
 public:
  Network(Wires& wires, Host host) : wires_(wires), host_(host) {}

  co::Async<StreamPtr> dial(co::detail::Address address) override {
    const Host remote = std::stoul(address.host.substr(address.host.find_first_of("0123456789")));
    const std::shared_ptr<Socket> socket = wires_.open(host_, remote);
    StreamPtr stream = std::make_unique<Stream>(wires_, socket);
    const co::detail::Future<bool> answer;
    wires_.carry(host_, remote, wires_.delay(),
                 [&wires = wires_, socket, promise = answer.promise()] { knock(wires, socket, promise); });
    const bool accepted = co_await answer.get();
    if (!accepted) throw co::Error(co::Code::unavailable, "Connection refused");
    co_return stream;
  }

  co::Async<std::unique_ptr<co::detail::Listener>> listen(co::detail::Address address,
                                                          bool /*beyond_loopback*/) override {
    std::shared_ptr<Port>& port = wires_.ports_[host_];
    if (port && !port->closed) throw co::Error(co::Code::already_exists, "the port is taken");
    port = std::make_shared<Port>();
    port->host = host_;
    port->bound = co::detail::Address::parse(address_of(host_));
    if (address.is_wildcard()) port->bound.host = address.host;
    co_return std::make_unique<Listener>(wires_, port);
  }

  std::string host() override { return address_of(host_); }
  std::uint64_t locality() override { return host_ / wires_.weather_.hosts_per_machine; }

 private:
  static void knock(Wires& wires, const std::shared_ptr<Socket>& socket, const co::detail::Promise<bool>& answer) {
    if (socket->closed) return;
    const std::shared_ptr<Port> port = wires.ports_[socket->remote];
    const bool listens = port && !port->closed;
    if (listens) {
      const std::shared_ptr<Socket> accepted = wires.open(socket->remote, socket->host);
      accepted->peer = socket;
      socket->peer = accepted;
      port->backlog.push_back(accepted);
      accepted->process->post([port] { port->acceptor.set(); });
    }
    wires.carry(socket->remote, socket->host, wires.delay(),
                [socket, answer, listens] { socket->process->post([answer, listens] { answer.set(listens); }); });
  }

  Wires& wires_;
  Host host_;
};

std::string Wires::address_of(Host host, const std::string& prefix) { return prefix + std::to_string(host) + ":7000"; }

void Wires::plug(Host host, const std::shared_ptr<Process>& process) {
  processes_[host] = process;
  co::detail::Network::install(process->loop(), std::make_shared<Network>(*this, host));
}

void Wires::unplug(Host host) {
  if (const auto port = ports_[host]) close(*port);
  while (!sockets_[host].empty()) close(*sockets_[host].front());
}

void Wires::unblock(Host from, Host to) {
  const std::pair route(from, to);
  if (--blocked_[route] != 0) return;
  blocked_.erase(route);
  for (const auto& arrive : std::exchange(held_[route], {})) arrive();
}

void Wires::cut_after(std::size_t bytes, std::optional<Host> host, std::function<void(Host, Host)> on_cut) {
  cuts_.push_back({bytes, host, std::move(on_cut)});
}

std::size_t Wires::open_sockets() const {
  std::size_t count = 0;
  for (const auto& [host, sockets] : sockets_) count += sockets.size();
  return count;
}

void Wires::carry(Host from, Host to, Time delay, std::function<void()> arrive) {
  world_.deliver_after(delay, [this, route = std::pair(from, to), arrive = std::move(arrive)] {
    if (blocked_.contains(route)) {
      held_[route].push_back(arrive);
    } else {
      arrive();
    }
  });
}

void Wires::send(Socket& socket, std::function<void(Socket&)> arrive) {
  const std::shared_ptr<Socket> peer = socket.peer.lock();
  if (!peer) return;
  socket.last_arrival = std::max(socket.last_arrival, world_.now() + delay());
  // The sender is kept too, for the reset that a closed peer answers with.
  carry(socket.host, socket.remote, socket.last_arrival - world_.now(),
        [this, peer, sender = socket.shared_from_this(), arrive = std::move(arrive)] {
          arrive(*peer);
          notify(*peer);
        });
}

std::shared_ptr<Wires::Socket> Wires::open(Host host, Host remote) {
  auto socket = std::make_shared<Socket>();
  socket->host = host;
  socket->remote = remote;
  socket->process = processes_.at(host);
  socket->shares_memory = share_memory(host, remote);
  sockets_[host].push_back(socket);
  return socket;
}

bool Wires::share_memory(Host a, Host b) {
  const std::size_t percent = world_.fast_paths.lending_percent;
  if (percent == 0) return false;
  const auto [entry, is_new] = share_memory_.try_emplace({std::min(a, b), std::max(a, b)});
  if (is_new) entry->second = dice_.below(100) < percent;
  return entry->second;
}

bool Wires::send_descriptor(Socket& socket, int descriptor) {
  const std::shared_ptr<Socket> peer = socket.peer.lock();
  const bool unreliable = world_.fast_paths.loses_descriptors;
  if (socket.closed || !peer || peer->closed || (unreliable && dice_.one_in(8))) return false;
  // A receiver that has no descriptor to spare gets the message without it.
  const bool lost = unreliable && dice_.one_in(4);
  const int copy = lost ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (!lost && copy < 0) world_.fail("the simulation has run out of descriptors");
  peer->descriptors.emplace_back(copy);
  return true;
}

int Wires::take_descriptor(Socket& socket) {
  if (socket.descriptors.empty()) {
    if (!socket.closed) world_.fail("a link takes a descriptor that was never sent");
    return -1;
  }
  const int descriptor = socket.descriptors.front().release();
  socket.descriptors.pop_front();
  ++(descriptor < 0 ? world_.taken.descriptors_lost : world_.taken.regions_lent);
  world_.note(fmt::format("  host {} {} a descriptor from host {}", socket.host, descriptor < 0 ? "misses" : "takes",
                          socket.remote));
  return descriptor;
}

std::optional<Wires::Cut> Wires::cut_within(const Socket& socket, std::size_t bytes) {
  for (auto cut = cuts_.begin(); cut != cuts_.end(); ++cut) {
    if (cut->host && cut->host != socket.host && cut->host != socket.remote) continue;
    if (cut->bytes < bytes) {
      Cut due = std::move(*cut);
      cuts_.erase(cut);
      return due;
    }
    cut->bytes -= bytes;
  }
  return std::nullopt;
}

std::size_t Wires::write(Socket& socket, std::span<const std::byte> first, std::span<const std::byte> second) {
  std::size_t count = std::min(first.size() + second.size(), weather_.buffer - socket.unread);
  if (weather_.choppy && dice_.one_in(4)) count = dice_.any_scale(count);
  if (count == 0) return 0;
  socket.unread += count;
  writes_.push_back(count);
  traffic_[{socket.host, socket.remote}] += count;
  socket.process->count_write();
  world_.note(count);

  const std::shared_ptr<Socket> peer = socket.peer.lock();
  if (!peer) {
    carry(socket.remote, socket.host, 2 * delay(), [this, self = socket.shared_from_this()] {
      self->was_reset = true;
      notify(*self);
    });
  }
  if (!peer || socket.severed) return count;

  const std::optional<Cut> cut = cut_within(socket, count);
  const std::size_t passing = cut ? cut->bytes : count;
  first = first.first(std::min(passing, first.size()));
  second = second.first(passing - first.size());
  peer->input.insert(peer->input.end(), first.begin(), first.end());
  peer->input.insert(peer->input.end(), second.begin(), second.end());
  send(socket, [this, passing](Socket& target) {
    if (target.closed) {
      reset(target);
    } else if (!target.severed) {
      target.arrived += passing;
    }
  });
  if (cut) {
    socket.severed = true;
    reset(socket);
    reset(*peer);
    cut->on_cut(socket.host, socket.remote);
  }
  return count;
}

/// Sends the peer a reset.
void Wires::reset(Socket& socket) {
  send(socket, [](Socket& peer) { peer.severed = peer.was_reset = true; });
}

bool Wires::can_write(const Socket& socket) const {
  return socket.writer && (socket.closed || socket.was_reset || socket.unread <= weather_.buffer / 2);
}

void Wires::notify(Socket& socket) {
  if (socket.can_read() && !socket.polls_reads()) socket.process->post(finish_read(socket));
  if (can_write(socket) && !socket.polls_writes()) {
    socket.process->post([writer = std::exchange(socket.writer, nullptr)] { writer->on_writable(); });
  }
  if (socket.can_read() || can_write(socket)) socket.process->on_stream_ready();
}

bool Wires::poll(Socket& socket) {
  if (!socket.can_read() && !can_write(socket)) return false;
  const std::shared_ptr<Socket> kept = socket.shared_from_this();  // an observer may destroy the stream
  if (can_write(socket)) std::exchange(socket.writer, nullptr)->on_writable();
  if (socket.can_read()) finish_read(socket)();
  return true;
}

std::size_t Wires::read_arrived(Socket& socket, std::span<std::byte> first, std::span<std::byte> second) {
  std::size_t count = std::min(socket.arrived - socket.consumed, first.size() + second.size());
  if (socket.closed || count == 0) return 0;
  if (weather_.choppy && dice_.one_in(3)) count = 1 + dice_.any_scale(count - 1);
  const std::byte* data = &socket.input[socket.consumed];
  const std::size_t head = std::min(count, first.size());
  std::memcpy(first.data(), data, head);
  if (count > head) std::memcpy(second.data(), data + head, count - head);
  socket.consumed += count;
  if (socket.consumed == socket.input.size()) {
    socket.input.clear();
    socket.arrived = socket.consumed = 0;
  }
  send(socket, [count](Socket& peer) { peer.unread -= count; });
  return count;
}

std::function<void()> Wires::finish_read(Socket& socket) {
  const std::size_t count = read_arrived(socket, socket.first, socket.second);
  std::error_code error;
  if (socket.closed) {
    error = std::make_error_code(std::errc::operation_canceled);
  } else if (count == 0 && !socket.input_ended) {
    error = std::make_error_code(std::errc::connection_reset);
  }
  return [reader = std::exchange(socket.reader, nullptr), count, error] { reader->on_read(count, error); };
}

void Wires::close(Socket& socket) {
  if (std::exchange(socket.closed, true)) return;
  const std::shared_ptr<Socket> kept = socket.shared_from_this();
  sockets_[socket.host].remove(kept);
  socket.descriptors.clear();
  if (socket.consumed < socket.arrived) {
    if (const auto peer = socket.peer.lock()) peer->severed = true;
    reset(socket);
  } else {
    send(socket, [](Socket& peer) { peer.input_ended = !peer.severed; });
    // A writer that is waiting for room would otherwise never find out.
    if (socket.consumed < socket.input.size()) reset(socket);
  }
  notify(socket);
}

void Wires::close(Port& port) {
  if (std::exchange(port.closed, true)) return;
  for (const auto& socket : std::exchange(port.backlog, {})) close(*socket);
  port.acceptor.set();
}

}  // namespace simulation
