#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "simulation/damage.hpp"
#include "simulation/world.hpp"
#include "transport/transport.hpp"

namespace simulation {

/// How the network behaves when nothing is wrong with it.
struct Weather {
  Time latency = 50us;
  /// Bytes that may be written to a connection and not yet read.
  std::size_t buffer = std::size_t{1} << 20U;
  /// Whether reads and writes often move fewer bytes than they could.
  bool choppy = false;
  /// So many hosts in a row tell the runtime that they are one machine.
  std::size_t hosts_per_machine = 1;
};

/// The simulated network. It keeps TCP's rules: bytes arrive in order or not at all, and closing with unread input
/// resets the connection and drops what is still on its way. A connection between two hosts that share memory also
/// carries real descriptors, so that its link lends tensors.
class Wires {
 public:
  Wires(World& world, Dice dice, Weather weather) : world_(world), dice_(dice), weather_(weather) {}

  /// Any host name that ends in the host's number reaches it, so a task can change its address.
  static std::string address_of(Host host, const std::string& prefix = "host");

  void plug(Host host, const std::shared_ptr<Process>& process);
  /// Closes the host's sockets, as its kernel does when the process dies.
  void unplug(Host host);

  /// Holds back all that `from` sends `to`, until as many calls of `unblock`.
  void block(Host from, Host to) { ++blocked_[{from, to}]; }
  void unblock(Host from, Host to);

  /// Lets `bytes` more be written, by or to `host` or else anywhere, and cuts the connection that carries the next.
  void cut_after(std::size_t bytes, std::optional<Host> host, std::function<void(Host, Host)> on_cut);
  void forget_cuts() { cuts_.clear(); }

  /// The size of each write so far.
  const std::vector<std::size_t>& writes() const noexcept { return writes_; }
  std::size_t open_sockets() const;
  std::size_t open_sockets(Host host) const { return sockets_.at(host).size(); }
  /// The bytes that each host has written to each other since the last call.
  std::map<std::pair<Host, Host>, std::size_t> take_traffic() { return std::exchange(traffic_, {}); }

 private:
  struct Socket;
  struct Port;
  class Stream;
  class Listener;
  class Network;

  struct Cut {
    std::size_t bytes;
    std::optional<Host> host;
    std::function<void(Host, Host)> on_cut;
  };

  /// Runs `arrive` once a packet has got from one host to the other.
  void carry(Host from, Host to, Time delay, std::function<void()> arrive);
  /// The same, behind all that the socket has sent before.
  void send(Socket& socket, std::function<void(Socket& peer)> arrive);
  std::shared_ptr<Socket> open(Host host, Host remote);
  std::size_t write(Socket& socket, std::span<const std::byte> first, std::span<const std::byte> second);
  std::optional<Cut> cut_within(const Socket& socket, std::size_t bytes);
  bool share_memory(Host a, Host b);
  bool send_descriptor(Socket& socket, int descriptor);
  int take_descriptor(Socket& socket);
  bool can_write(const Socket& socket) const;
  /// Fills the pending read's buffers, and returns the call that tells its observer.
  std::function<void()> finish_read(Socket& socket);
  std::size_t read_arrived(Socket& socket, std::span<std::byte> first, std::span<std::byte> second);
  /// Completes the read or write that has become ready, or leaves it for `poll` if the loop polls the socket.
  void notify(Socket& socket);
  bool poll(Socket& socket);
  void reset(Socket& socket);
  void close(Socket& socket);
  void close(Port& port);
  Time delay() { return (weather_.latency / 4) + up_to(dice_, weather_.latency); }

  World& world_;
  Dice dice_;
  const Weather weather_;
  std::map<Host, std::shared_ptr<Process>> processes_;
  std::map<Host, std::shared_ptr<Port>> ports_;
  std::map<Host, std::list<std::shared_ptr<Socket>>> sockets_;
  std::map<std::pair<Host, Host>, int> blocked_;
  std::map<std::pair<Host, Host>, std::vector<std::function<void()>>> held_;
  std::map<std::pair<Host, Host>, bool> share_memory_;
  std::list<Cut> cuts_;
  std::vector<std::size_t> writes_;
  std::map<std::pair<Host, Host>, std::size_t> traffic_;
};

}  // namespace simulation
