// Workers in processes of their own, and links that are slow or break. Their gate never opens, so `Hold` never ends.

#include <deque>

#include "support/channel_ops.hpp"
#include "support/cluster.hpp"
#include "support/gate.hpp"
#include "support/process.hpp"
#include "support/sockets.hpp"

namespace {

/// Long enough that a loaded machine does not make a live worker look silent.
constexpr auto short_timeout = 2s;

struct Processes : Cluster {
  explicit Processes(int count, co::ContextOptions options = {}) {
    for (int index = 0; index < count; ++index) spec.set("worker", index, launch("127.0.0.1:0"));
    connect(std::move(options));
  }

  std::string launch(const std::string& address) {
    const std::vector<std::string> command{TEST_WORKER, "--listen", address, "--threads", "2", "--log-level", "error"};
    const std::string greeting = workers.emplace_back(command).read_line();
    return greeting.substr(greeting.rfind(' ') + 1);
  }

  std::deque<Process> workers;
};

}  // namespace

TEST_CASE("a killed worker is noticed without a timeout, and a restarted one is taken back",
          "[loss][lease][update][channel]") {
  Processes c(2, {.peer_timeout = 0s});
  const co::Rendezvous here = c.ctx.rendezvous();
  const co::Handle kept = c.worker(0).put(matrix_m());
  const co::Handle lost = kept.to(c.worker(1));
  c.wait(send_from(c.worker(1), client_task(), "early", ramp(1U << 20U)).ready());
  c.await_stats(task(1), [](const co::Stats& stats) { return stats.buffered_bytes + stats.pending_ops == 0; });
  const co::Handle held = c.worker(1).run("Hold", lost);
  Pending fetch = c.start(held.fetch());
  Pending dependant = c.start(c.worker(0).run("Neg", held).fetch());
  Pending between = c.start(recv_on(c.worker(0), task(1), "never").fetch());
  Pending receive = c.start(here.recv(task(1), "never"));
  Pending sync = c.start(c.ctx.sync());
  c.await_stats(task(0), [](const co::Stats& stats) { return stats.channels == 2; });

  c.workers[1].kill();
  const Socket down = Socket::reserve(c.spec.address("worker", 1));
  for (const co::Error& error :
       {fetch.error(), dependant.error(), between.error(), receive.error(), sync.error(), c.error_of(lost.fetch()),
        c.error_of(c.ctx.stats(task(1))), c.error_of(here.send(task(1), "late", number(1)))}) {
    check_error(error, co::Code::unavailable);
    CHECK(error.task() == task(1));
  }
  CHECK(c.wait(c.ctx.next_event()).kind == co::Event::lost);
  CHECK(c.wait(here.recv(task(1), "early")) == ramp(1U << 20U));
  check_error(c.error_of(here.recv(task(1), "early")), co::Code::unavailable, task(1));

  c.launch(down.address());
  c.wait(c.ctx.update(c.ctx.cluster()));
  CHECK(c.wait(c.ctx.next_event()).kind == co::Event::replaced);
  check_error(c.error_of(lost.fetch()), co::Code::aborted, task(1), "restarted");
  CHECK(c.fetch(c.worker(1).run("MatMul", kept, kept).to(c.worker(0))) == m_times_m());
}

TEST_CASE("a restart is named even before an update", "[lease]") {
  const Socket port = Socket::reserve();
  const std::string address = port.address();
  Processes c(0);
  c.spec.set("worker", 0, c.launch(address));
  // The client gives the new worker only a moment to explain itself, which a loaded machine may miss.
  co::Error error(co::Code::unavailable, "");
  for (int round = 0; round < 5 && error.code() == co::Code::unavailable; ++round) {
    c.connect();
    const co::Handle old = c.worker(0).put(number(1));
    c.workers.back().kill();
    c.wait(c.ctx.next_event());
    c.launch(address);
    error = c.error_of(old.fetch());
  }
  check_error(error, co::Code::aborted, task(0), "restarted");
}

TEST_CASE("a worker that is killed in the middle of a transfer leaves nothing behind", "[loss][channel]") {
  Processes c(2, {.peer_timeout = 0s});
  Proxy proxy(c.launch("127.0.0.1:0"));
  c.spec.set("worker", 2, proxy.address());
  c.wait(c.ctx.update(c.spec));
  const bool sender_dies = GENERATE(true, false);
  {
    const co::Handle large = c.worker(0).put(ramp(64U << 20U));
    proxy.set(Proxy::Pace::slow);
    Pending copy = c.start(large.to(c.worker(2)).ready());
    c.await_stats(task(2), [](const co::Stats& stats) { return stats.buffered_bytes != 0; });
    c.workers[sender_dies ? 0 : 2].kill();
    check_error(copy.error(), co::Code::unavailable, task(sender_dies ? 0 : 2));
  }
  c.await_stats(task(sender_dies ? 2 : 0),
                [](const co::Stats& stats) { return holds_nothing(stats) && stats.allocated_bytes == 0; });
}

TEST_CASE("a frozen worker is lost at peer_timeout, and what it sends later changes nothing", "[loss][update]") {
  Processes c(2, {.peer_timeout = short_timeout});
  const co::Handle kept = c.worker(0).put(number(1));
  const co::Handle old = kept.to(c.worker(1));
  c.wait(old.ready());

  c.workers[1].freeze();
  send_from(c.worker(1), client_task(), "late", number(1));
  Pending dependant = c.start(c.worker(0).run("Neg", old).fetch());
  check_error(c.error_of(old.fetch()), co::Code::unavailable, task(1), "peer_timeout");
  check_error(dependant.error(), co::Code::unavailable, task(1));
  CHECK(c.wait(c.ctx.next_event()).task.str() == task(1));

  c.workers[1].signal(SIGCONT);
  check_error(c.error_of(old.fetch()), co::Code::unavailable, task(1));
  while (!c.worker(1).alive()) {
    REQUIRE(c.ctx.view_id() < 30);
    c.wait(c.ctx.update(c.spec));
  }
  check_error(c.error_of(old.fetch()), co::Code::aborted, "replaced");
  CHECK(c.fetch(c.worker(1).run("Neg", kept).to(c.worker(0))) == number(-1));
  c.await_stats(client_task(), holds_nothing);
  c.await_stats(task(1), [](const co::Stats& stats) { return stats.contexts == 1; });
}

TEST_CASE("a shorter pause is harmless, and no replacement", "[loss][update]") {
  Processes c(2, {.peer_timeout = patience});
  const co::Handle kept = c.worker(1).put(number(1));
  c.wait(kept.ready());
  c.workers[1].freeze();
  Pending dependant = c.start(c.worker(0).run("Neg", kept).fetch());
  check_error(c.error_of(co::within(10ms, c.ctx.stats(task(1)))), co::Code::deadline_exceeded);
  c.spec.set("worker", 2, c.launch("127.0.0.1:0"));
  c.wait(c.ctx.update(c.spec));
  // The frozen worker has yet to hear of the task that dials it.
  Pending from_new = c.start(c.worker(1).run("Add", kept, c.worker(2).put(number(2))).fetch());
  c.wait(c.ctx.stats(task(2)));

  c.workers[1].signal(SIGCONT);
  CHECK(dependant.get() == number(-1));
  CHECK(from_new.get() == number(3));
}

TEST_CASE("a stall of the client's own is not held against its workers", "[loss]") {
  const Processes c(1, {.peer_timeout = 1s});
  const co::Handle kept = c.worker(0).put(number(1));
  c.wait(kept.ready());
  asio::post(c.runtime.executor(), [] { std::this_thread::sleep_for(1.5s); });
  c.wait(co::sleep(100ms));
  CHECK(c.fetch(kept) == number(1));
}

TEST_CASE("close is bounded with a frozen peer, a blocked send and a waiting receive", "[close]") {
  const Processes c(2, {.peer_timeout = 0s});
  c.workers[1].freeze();
  const co::Rendezvous here = c.ctx.rendezvous();
  c.wait(here.send(task(1), "full", ramp(32U << 20U)));
  Pending send = c.start(here.send(task(1), "full", number(1)));
  Pending receive = c.start(here.recv(task(1), "never"));
  c.wait(c.ctx.stats(task(0)));
  c.wait(c.ctx.close());
  check_error(send.error(), co::Code::aborted, "closed");
  check_error(receive.error(), co::Code::aborted, "closed");
}

TEST_CASE("stop is bounded with a frozen peer and a blocked send", "[close]") {
  Processes c(1, {.peer_timeout = 0s});
  // Only a socket blocks this send: in shared memory the tensor would cross by reference.
  c.spec.set("worker", 1, c.add_server({.transport = co::Transport::tcp}).address());
  c.wait(c.ctx.update(c.spec));
  const co::Handle large = c.worker(1).put(ramp(32U << 20U));
  c.wait(co::all(large.ready(), c.worker(1).put(number(1)).to(c.worker(0)).ready()));
  c.workers[0].freeze();
  large.to(c.worker(0));
  c.await_stats(0, [](const co::Stats& stats) { return stats.buffered_bytes != 0; });
  c.wait(c.servers[0].stop());
  check_error(c.error_of(large.fetch()), co::Code::unavailable, task(1));
}

TEST_CASE("a replacement that dies at once can be replaced again", "[update]") {
  Processes c(2);
  const co::Handle kept = c.worker(0).put(number(1));
  for (int round = 0; round < 3; ++round) {
    c.workers.back().kill();
    check_error(c.error_of(kept.to(c.worker(1)).fetch()), co::Code::unavailable, task(1));
    c.spec.set("worker", 1, c.launch("127.0.0.1:0"));
    c.wait(c.ctx.update(c.spec));
  }
  CHECK(c.fetch(c.worker(1).run("Neg", kept).to(c.worker(0))) == number(-1));
}

TEST_CASE("a bulk transfer on a slow link holds up no small call, and kills no lease", "[fairness][lease]") {
  Cluster c;
  Proxy proxy(c.add_server().address());
  c.spec = co::ClusterSpec::parse("worker=" + proxy.address() + "," + c.add_server().address());
  const co::Tensor bulk = ramp(64U << 20U);
  c.connect({.keep_alive = short_timeout, .peer_timeout = short_timeout});
  const std::array sources{c.worker(0).put(bulk), c.worker(1).put(bulk)};
  c.wait(c.ctx.sync());

  proxy.set(Proxy::Pace::slow);
  Pending up = c.start(c.worker(0).put(bulk).ready());
  Pending down = c.start(sources[0].fetch());
  Pending across = c.start(sources[1].to(c.worker(0)).ready());
  const auto end = std::chrono::steady_clock::now() + 1.25 * short_timeout;
  while (std::chrono::steady_clock::now() < end) {
    CHECK(c.fetch(c.worker(0).run("Neg", c.worker(1).put(number(1)))) == number(-1));
    c.wait(c.ctx.stats(task(0)));
  }
  CHECK_FALSE((up.done() || down.done() || across.done()));
  proxy.set(Proxy::Pace::fast);
  up.get();
  across.get();
  CHECK(down.get() == bulk);
}

TEST_CASE("kernels that fill every thread hold up no small call, and kill no lease", "[fairness]") {
  const Gate gate;
  const Cluster c(1, {.keep_alive = 1s, .peer_timeout = 1s}, {.ops = gate.added_to(), .threads = 2});
  for (int i = 0; i < 4; ++i) c.worker(0).run("Hold", number(i));
  eventually([&] { return gate.entered() == 2; });
  check_error(c.error_of(co::within(1.3s, c.ctx.next_event())), co::Code::deadline_exceeded);
  CHECK(c.fetch(c.worker(0).run("MatMul", matrix_m(), matrix_m())) == m_times_m());
  CHECK(gate.entered() == 2);
  gate.open();
  c.wait(c.ctx.sync());
}

TEST_CASE("a cut between two live workers fails what was on it, and loses neither", "[loss][links]") {
  Cluster c;
  Proxy proxy(c.add_server().address());
  c.spec = co::ClusterSpec::parse("worker=" + proxy.address() + "," + c.add_server().address());
  c.connect();
  const co::Handle large = c.worker(1).put(ramp(64U << 20U));
  proxy.set(Proxy::Pace::slow);
  Pending copy = c.start(large.to(c.worker(0)).ready());
  c.await_stats(0, [](const co::Stats& stats) { return stats.buffered_bytes != 0; });
  proxy.cut(1);
  check_error(copy.error(), co::Code::unavailable, task(0), task(1));
  proxy.set(Proxy::Pace::fast);
  CHECK(c.fetch(c.worker(0).run("Max", large)) == number((16 << 20) - 1));
}
