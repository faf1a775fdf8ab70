#pragma once

// Servers and a context on a loop of their own thread, so that a test reads as blocking code and asserts on its own
// thread. Every wait here fails the test instead of hanging it.

#include <coterie/base/runtime.hpp>
#include <coterie/client/context.hpp>
#include <coterie/server/server.hpp>

#include <chrono>
#include <cstddef>
#include <future>
#include <memory>
#include <mutex>
#include <numeric>
#include <string>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "support/catch.hpp"

using namespace std::chrono_literals;

/// Only a hang takes this long.
inline constexpr std::chrono::seconds patience{60};

inline co::Tensor matrix_m() { return co::Tensor::of<float>({2, 2}, {1, 2, 3, 4}); }
inline co::Tensor m_times_m() { return co::Tensor::of<float>({2, 2}, {7, 10, 15, 22}); }
inline co::Tensor number(int value) { return co::Tensor::scalar(value); }

/// `first`, `first + 1`... as `i32`, so that no two places hold the same.
inline co::Tensor ramp(std::size_t bytes, int first = 0) {
  co::Tensor tensor = co::Tensor::empty(co::DType::i32, {bytes / 4});
  const auto values = tensor.mutable_values<int>();
  std::iota(values.data(), values.data() + values.size(), first);
  return tensor;
}

inline std::string task(int index) { return "/job:worker/replica:0/task:" + std::to_string(index); }
inline std::string client_task() { return "/job:client/replica:0/task:0"; }

/// Returns once `holds()`, for what nothing announces.
template <class Condition>
void eventually(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) FAIL("the condition never came to hold");
    std::this_thread::sleep_for(1ms);
  }
}

/// Whether a task holds nothing but its sessions and their links.
inline bool holds_nothing(const co::Stats& stats) {
  return stats.handles + stats.bytes + stats.buffered_bytes + stats.pending_ops + stats.channels == 0;
}

/// Keeps what a `LogSink` is given. It must outlive whatever has its sink.
class Log {
 public:
  co::LogSink sink() const {
    return [this](co::LogLevel /*level*/, std::string_view line) {
      const std::lock_guard lock(mutex_);
      lines_.emplace_back(line);
    };
  }
  /// The number of lines that have `part`.
  std::size_t count(std::string_view part) const {
    const std::lock_guard lock(mutex_);
    std::size_t found = 0;
    for (const std::string& line : lines_) found += line.find(part) != std::string::npos ? 1 : 0;
    return found;
  }
  void await(std::string_view part) const {
    INFO("looking in the log for: " << part);
    eventually([&] { return count(part) != 0; });
  }

 private:
  mutable std::mutex mutex_;
  mutable std::vector<std::string> lines_;
};

/// A wait that runs beside the test. Dropping it cancels it.
template <class T = void>
class Pending {
 public:
  Pending(const asio::any_io_executor& executor, co::Async<T> body) : scope_(std::make_unique<co::Scope>(executor)) {
    std::promise<co::Result<T>> promise;
    result_ = promise.get_future();
    scope_->spawn(report(std::move(body), std::move(promise)));
  }

  bool done() const { return result_.wait_for(0s) == std::future_status::ready; }
  void cancel() { scope_->cancel(); }

  // Only one of these may be called, once.

  co::Result<T> result() {
    if (result_.wait_for(patience) != std::future_status::ready) FAIL("the wait did not end");
    return result_.get();
  }
  T get() { return static_cast<T>(result().value()); }
  co::Error error() {
    const co::Result<T> ended = result();
    if (ended) FAIL("no coterie::Error was thrown");
    return ended.error();
  }

 private:
  static co::Async<> report(co::Async<T> body, std::promise<co::Result<T>> promise) {
    co::Result<T> ended;
    try {
      if constexpr (std::is_void_v<T>) {
        co_await std::move(body);
        ended = std::monostate();
      } else {
        ended = co_await std::move(body);
      }
    } catch (...) {
      ended = co::detail::to_error(std::current_exception());
    }
    promise.set_value(std::move(ended));
  }

  std::unique_ptr<co::Scope> scope_;
  std::future<co::Result<T>> result_;
};

struct Cluster {
  /// Only the loop.
  Cluster() = default;
  /// Tasks 0 to `workers - 1` of job `worker`, and a context on them.
  explicit Cluster(int workers, co::ContextOptions context = {}, const co::ServerOptions& server = {}) {
    for (int index = 0; index < workers; ++index) spec.set("worker", index, add_server(server).address());
    connect(std::move(context));
  }

  /// Starts the next of `servers`, and leaves `spec` alone.
  co::Server add_server(co::ServerOptions options = {}) {
    return servers.emplace_back(wait(co::Server::start(std::move(options))));
  }
  /// Sets `ctx` to a new context on `spec`.
  void connect(co::ContextOptions options = {}) { ctx = wait(co::Context::connect(spec, std::move(options))); }
  co::Device worker(int index) const { return ctx.device(task(index)); }

  /// Waits begin in the order in which they are started.
  template <class T>
  Pending<T> start(co::Async<T> body) const {
    return {runtime.executor(), std::move(body)};
  }
  template <class T>
  T wait(co::Async<T> body) const {
    return start(std::move(body)).get();
  }
  template <class T>
  co::Error error_of(co::Async<T> body) const {
    return start(std::move(body)).error();
  }
  co::Tensor fetch(const co::Handle& handle) const { return wait(handle.fetch()); }

  /// Asks the server itself, which sends nothing and works without a context.
  co::Stats stats(std::size_t server) const { return wait(servers.at(server).stats()); }
  template <class Condition>
  void await_stats(std::size_t server, Condition holds) const {
    eventually([&] { return holds(stats(server)); });
  }
  /// The same, through the context: for the client's own task, or a worker in another process.
  template <class Condition>
  void await_stats(const std::string& name, Condition holds) const {
    eventually([&] { return holds(wait(ctx.stats(name))); });
  }

  co::Runtime runtime;
  std::vector<co::Server> servers;
  co::ClusterSpec spec;
  co::Context ctx;
};
