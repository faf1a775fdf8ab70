#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/cluster/stats.hpp>
#include <coterie/cluster/status.hpp>
#include <coterie/rendezvous/mailbox.hpp>
#include <coterie/server/server_options.hpp>
#include <coterie/session/session.hpp>

#include <memory>
#include <optional>
#include <string>

namespace coterie {

/// The part of a process that owns devices, listens, and serves any number of contexts. Copies share it, and may be
/// used from any thread; dropping the last one stops it. Once its loop has ended, waits throw `failed_precondition`.
class Server {
 public:
  Server() = default;

  /// Listens, on the awaiting coroutine's executor. Throws `already_exists` if the port is taken, `permission_denied`
  /// for an unguarded address beyond loopback, and `invalid_argument` for bad options.
  static Async<Server> start(ServerOptions options = {});

  /// `HOST:PORT`, for a `ClusterSpec`: the advertised address, or else the bound one.
  std::string address() const;
  /// Where it listens, with the port that it really got.
  std::string bound_address() const;
  /// Throws `failed_precondition` unless the server was started with a cluster, or with `meet_at`.
  Session session() const;

  /// What this server holds, as `Context::stats` would tell a client; all zeros once it has stopped.
  Async<Stats> stats() const;
  /// What `cluster_status` would be told, with the waits. Once it has stopped, the answer has an `error`.
  Async<TaskStatus> status() const;
  /// The mailbox of that name, which is made if there is none; posts may come before or after. A capacity that is
  /// given replaces the one that it had.
  Mailbox mailbox(const std::string& name, std::optional<MailboxCapacity> capacity = {}) const;
  /// Waits until all that the server's own session has sent is on its receivers' hosts, where this task's end can no
  /// longer lose it. Throws `deadline_exceeded` after `stop_timeout`, and `unavailable` if a task has been lost, since
  /// the last call, with values that it had not acknowledged. Both name the task and the channels.
  Async<> flush() const;
  /// Stops without failing a pool's call. It gives its clients, and the peers that it has links to, `Event::draining`;
  /// leaves its head; refuses new contexts; and hands back the pools' calls that have not started, which then run
  /// elsewhere. Once all else that had arrived has ended, or after `grace`, it does as `stop` does. Cancelling ends the
  /// wait only.
  Async<> drain(Duration grace = std::chrono::seconds(20)) const;
  /// Sends what was accepted, says goodbye, and frees every session and the port. Its own session waits as `flush`
  /// does, but logs what it must abandon and does not throw; contexts get about two seconds. Kernels that are running
  /// are asked to stop, and not waited for. It may be called again.
  Async<> stop() const;

  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace coterie
