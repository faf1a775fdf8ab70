// Threads other than the test's give back how many results were wrong, and their errors, through futures.

#include <algorithm>
#include <atomic>

#include "support/cluster.hpp"

#include <asio/executor_work_guard.hpp>

namespace {

constexpr int threads = 4;

template <class Body>
void check_on_threads(const Body& body) {
  std::vector<std::future<int>> wrong;
  wrong.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) wrong.push_back(std::async(std::launch::async, body, thread));
  for (auto& count : wrong) CHECK(count.get() == 0);
}

/// An `io_context` of the host's, with no strand.
struct Pool {
  Pool() {
    for (std::thread& thread : running) thread = std::thread([this] { io.run(); });
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    io.stop();
    for (std::thread& thread : running) thread.join();
  }

  template <class T>
  Pending<T> start(co::Async<T> body) {
    return {io.get_executor(), std::move(body)};
  }

  asio::io_context io;
  asio::executor_work_guard<asio::io_context::executor_type> work{io.get_executor()};
  std::array<std::thread, 3> running;
};

co::Async<int> count_wrong_sums(co::Context ctx, co::Handle one, int first) {
  int wrong = 0;
  for (int i = first; i < first + 50; ++i) {
    co_await ctx.throttle();
    const co::Handle sum = ctx.device(task(i % 2)).run("Add", number(i), one);
    const co::Tensor result = co_await co::within(patience, sum.to(ctx.device(task((i + 1) % 2))).fetch());
    wrong += result == number(i + 1) ? 0 : 1;
    if (i % 16 == 0) co_await co::all(ctx.sync(), ctx.stats(task(0)));
  }
  co_return wrong;
}

co::Async<> send_all(co::Rendezvous rendezvous, int first, int count) {
  for (int i = first; i < first + count; ++i) co_await rendezvous.send(client_task(), "x", number(i));
}

/// Its receives keep timing out, so cancellation races with the senders.
co::Async<std::vector<int>> receive_hastily(co::Rendezvous rendezvous, std::size_t count) {
  std::vector<int> values;
  while (values.size() < count) {
    const auto value = co_await co::attempt(co::within(200us, rendezvous.recv(client_task(), "x")));
    if (value || value.error().code() != co::Code::deadline_exceeded) values.push_back(value->item<int>());
  }
  co_return values;
}

}  // namespace

TEST_CASE("threads share a context and its handles, each with a loop of its own", "[threads]") {
  Cluster c(2, {.mode = GENERATE(co::Mode::async, co::Mode::sync)});
  {
    const co::Handle one = c.worker(0).put(number(1));
    check_on_threads([&](int thread) {
      co::Async<int> sums = count_wrong_sums(c.ctx, one, thread * 100);
      return thread % 2 == 0 ? c.runtime.wait(std::move(sums)) : co::sync_wait(std::move(sums));
    });
  }
  c.await_stats(0, holds_nothing);
  c.await_stats(1, holds_nothing);
}

TEST_CASE("servers and a context run on a multi-threaded io_context", "[threads]") {
  Pool pool;
  const std::array servers{pool.start(co::Server::start()).get(), pool.start(co::Server::start()).get()};
  const auto spec = co::ClusterSpec::parse("worker=" + servers[0].address() + "," + servers[1].address());
  const co::Context ctx = pool.start(co::Context::connect(spec)).get();
  const co::Handle one = ctx.local().put(number(1));
  // These coroutines are on no strand at all.
  check_on_threads([&](int thread) {
    std::promise<int> wrong;
    std::future<int> result = wrong.get_future();
    asio::co_spawn(pool.io, count_wrong_sums(ctx, one, thread * 100),
                   [wrong = std::move(wrong)](const std::exception_ptr& thrown, int count) mutable {
                     wrong.set_value(thrown ? -1 : count);
                   });
    return result.get();
  });
  const co::Handle large = ctx.device(task(0)).put(ramp(4U << 20U));
  CHECK(pool.start(ctx.device(task(1)).run("Abs", large).fetch()).get() == ramp(4U << 20U));
  if (GENERATE(true, false)) pool.start(co::all(ctx.close(), servers[0].stop(), servers[1].stop())).get();
}

TEST_CASE("updates are safe beside ops from other threads", "[update][threads]") {
  Cluster c(2);
  co::ClusterSpec larger = c.spec;
  larger.set("worker", 2, c.add_server().address());
  const co::Handle one = c.worker(0).put(number(1));
  check_on_threads([&](int thread) {
    int wrong = 0;
    for (int i = 0; i < (thread < 2 ? 10 : 100); ++i) {
      if (thread < 2) {
        c.runtime.wait(c.ctx.update(i % 2 == 0 ? larger : c.spec));
      } else {
        wrong += c.runtime.wait(c.worker(1).run("Add", one, number(i)).fetch()) == number(i + 1) ? 0 : 1;
      }
    }
    return wrong;
  });
  CHECK(c.ctx.view_id() == 20);
}

TEST_CASE("each value is delivered once while threads send, receive and give up", "[channel][cancel][threads]") {
  constexpr int each = 200;
  const Cluster c(0, {.limits = {.channel_bytes = 1024}});
  std::array<std::vector<int>, 2> received;
  check_on_threads([&](int thread) {
    if (thread < 2) {
      received[thread] = co::sync_wait(co::within(patience, receive_hastily(c.ctx.rendezvous(), each)));
    } else {
      co::sync_wait(co::within(patience, send_all(c.ctx.rendezvous(), (thread - 2) * each, each)));
    }
    return 0;
  });
  std::vector<int> values = received[0];
  values.insert(values.end(), received[1].begin(), received[1].end());
  std::ranges::sort(values);
  CHECK(co::Tensor::of<int>({2 * each}, values) == ramp(sizeof(int) * 2 * each));
}

TEST_CASE("a context may close, or its loop end, while threads use it", "[close][loop][threads]") {
  const bool closes = GENERATE(true, false);
  for (int round = 0; round < 5; ++round) {
    auto c = std::make_unique<Cluster>(2, co::ContextOptions(), co::ServerOptions{.threads = 2});
    const co::Context ctx = c->ctx;
    const co::Handle one = c->worker(0).put(number(1));
    std::atomic<int> fetched = 0;
    std::vector<std::future<co::Code>> endings;
    endings.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) {
      endings.push_back(std::async(std::launch::async, [&] {
        try {
          for (;; ++fetched) co::sync_wait(co::within(patience, ctx.device(task(1)).run("Neg", one).fetch()));
        } catch (const co::Error& error) {
          return error.code();
        }
      }));
    }
    eventually([&] { return fetched > 20; });
    if (closes) {
      c->wait(ctx.close());
    } else {
      c.reset();
    }
    for (auto& ending : endings) CHECK(ending.get() == (closes ? co::Code::aborted : co::Code::failed_precondition));
  }
}
