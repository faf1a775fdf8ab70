#pragma once

// Two peers on loops of their own, joined by one transport.

#include <coterie/base/asio.hpp>

#include "support/cluster.hpp"
#include "support/sockets.hpp"

#include <array>
#include <optional>

#include <asio/executor_work_guard.hpp>

/// A loop of Coterie's, which polls, or a program's own with two threads, which is woken by the kernel.
class Host {
 public:
  explicit Host(bool own_loop) {
    if (own_loop) {
      runtime_.emplace();
      return;
    }
    for (std::thread& thread : threads_) thread = std::thread([this] { io_.run(); });
  }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() {
    io_.stop();
    for (std::thread& thread : threads_) {
      if (thread.joinable()) thread.join();
    }
  }

  template <class T>
  Pending<T> start(co::Async<T> body) {
    return {runtime_ ? runtime_->executor() : asio::any_io_executor(io_.get_executor()), std::move(body)};
  }

 private:
  asio::io_context io_;
  asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  std::array<std::thread, 2> threads_;
  std::optional<co::Runtime> runtime_;
};

/// `ramp`, allocated on whichever loop awaits it.
inline co::Async<co::Tensor> ramp_on_loop(std::size_t bytes, int first) { co_return ramp(bytes, first); }

struct Pair {
  explicit Pair(const co::ServerOptions& options, bool own_loops = true) {
    co::ServerOptions own = options;
    for (int side = 0; side < 2; ++side) own.cluster.set("worker", side, ports[side].address());
    for (int side = 0; side < 2; ++side) {
      own.task = task(side);
      servers[side] = hosts[side].emplace(own_loops).start(co::Server::start(own)).get();
      ends[side] = servers[side].session().rendezvous();
    }
    send(0, "hello", number(0));
    receive(1, "hello");
  }

  co::Tensor make(int side, std::size_t bytes, int first = 0) {
    return hosts[side]->start(ramp_on_loop(bytes, first)).get();
  }
  Pending<> start_send(int side, const std::string& name, co::Tensor tensor) {
    return hosts[side]->start(ends[side].send(task(1 - side), name, std::move(tensor)));
  }
  Pending<co::Tensor> start_receive(int side, const std::string& name) {
    return hosts[side]->start(ends[side].recv(task(1 - side), name));
  }
  void send(int side, const std::string& name, co::Tensor tensor) { start_send(side, name, std::move(tensor)).get(); }
  co::Tensor receive(int side, const std::string& name) { return start_receive(side, name).get(); }
  co::Stats stats(int side) { return hosts[side]->start(servers[side].stats()).get(); }

  std::array<Socket, 2> ports{Socket::reserve(), Socket::reserve()};
  std::array<std::optional<Host>, 2> hosts;
  std::array<co::Server, 2> servers;
  std::array<co::Rendezvous, 2> ends;
};
