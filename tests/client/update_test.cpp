#include "support/cluster.hpp"
#include "support/gate.hpp"
#include "support/sockets.hpp"

namespace {

void check_event(const Cluster& c, co::Event::Kind kind, int index) {
  const co::Event event = c.wait(c.ctx.next_event());
  CHECK(event.kind == kind);
  CHECK(event.task.str() == task(index));
}

/// Sends a value each way between every two workers.
void check_all_links(const Cluster& c) {
  for (const co::Device& from : c.ctx.devices()) {
    for (const co::Device& to : c.ctx.devices()) CHECK(c.fetch(to.run("Neg", from.put(number(1)))) == number(-1));
  }
}

bool serves_nobody(const co::Stats& stats) { return stats.contexts == 0; }
bool has_a_context(const co::Stats& stats) { return stats.contexts == 1; }

}  // namespace

TEST_CASE("an update neither waits for work nor disturbs it", "[update]") {
  const Gate gate;
  Cluster c(2, {}, {.ops = gate.added_to()});
  const co::Rendezvous rendezvous = c.ctx.rendezvous();
  const co::Handle old = c.worker(0).put(matrix_m());
  Pending held = c.start(c.worker(1).run("Hold", old).to(c.worker(0)).fetch());
  Pending receive = c.start(rendezvous.recv(client_task(), "later"));
  eventually([&] { return gate.entered() == 1; });

  CHECK(c.ctx.view_id() == 0);
  c.spec.set("worker", 2, c.add_server().address());
  c.wait(c.ctx.update(c.spec));
  CHECK(c.ctx.view_id() == 1);
  CHECK(c.ctx.cluster() == c.spec);
  check_event(c, co::Event::added, 2);
  CHECK(c.fetch(c.worker(2).run("MatMul", old, old).to(c.worker(1))) == m_times_m());
  check_all_links(c);

  gate.open();
  CHECK(held.get() == matrix_m());
  c.wait(rendezvous.send(client_task(), "later", number(1)));
  CHECK(receive.get() == number(1));
}

TEST_CASE("the loss of an idle worker is no error for sync, although its links were reset first", "[update]") {
  const Cluster c(3, {.transport = GENERATE(co::Transport::tcp, co::Transport::automatic)});
  check_all_links(c);
  c.wait(c.ctx.sync());
  c.wait(c.servers[2].stop());
  check_event(c, co::Event::lost, 2);
  CHECK_NOTHROW(c.wait(c.ctx.sync()));
}

TEST_CASE("a context may begin and end with no worker", "[update]") {
  Cluster c(0);
  c.wait(c.ctx.update(co::ClusterSpec::parse("worker=" + c.add_server().address())));
  const co::Handle kept = c.worker(0).run("Neg", number(1)).to(c.ctx.local());
  c.wait(kept.ready());
  c.wait(c.ctx.update({}));
  CHECK(c.fetch(kept) == number(-1));
}

TEST_CASE("a removed task fails what depends on it, and leaves nothing", "[update]") {
  const Gate gate;
  Cluster c(2, {.limits = {.peer_bytes = 1024}}, {.ops = gate.added_to()});
  const co::Device leaving = c.worker(1);
  {
    const co::Handle there = leaving.put(matrix_m());
    const co::Handle copied = there.to(c.worker(0));
    c.wait(copied.ready());
    Pending dependant = c.start(c.worker(0).run("Neg", leaving.run("Hold", there)).fetch());
    Pending receive = c.start(c.ctx.rendezvous().recv(task(1), "never"));
    c.wait(c.ctx.rendezvous().send(task(1), "unwanted", ramp(1U << 20U)));
    CHECK(c.wait(c.ctx.stats(client_task())).buffered_bytes == 1U << 20U);

    c.spec.erase("worker", 1);
    c.wait(c.ctx.update(c.spec));
    check_event(c, co::Event::removed, 1);
    CHECK(c.stats(1).contexts == 0);
    for (const co::Error& error :
         {dependant.error(), receive.error(), c.error_of(there.fetch()), c.error_of(leaving.put(number(1)).ready()),
          c.error_of(c.worker(0).run("Neg", there).fetch())}) {
      check_error(error, co::Code::unavailable, task(1), "removed");
    }
    check_error(error_of([&] { c.worker(1); }), co::Code::not_found);
    CHECK(c.fetch(copied) == matrix_m());
  }
  c.await_stats(0, holds_nothing);
  c.await_stats(client_task(), holds_nothing);
}

TEST_CASE("a new address or a new incarnation is a replacement", "[update]") {
  Cluster c(2);
  const co::Device device = c.worker(1);
  const co::Handle kept = c.worker(0).put(number(1));
  const co::Handle old = device.run("Neg", kept);
  c.wait(old.ready());

  const bool restarted = GENERATE(false, true);
  const std::string address = c.servers[1].address();
  if (restarted) c.wait(c.servers[1].stop());
  c.spec.set("worker", 1, c.add_server({.listen = restarted ? address : ""}).address());
  c.wait(c.ctx.update(c.spec));
  if (restarted) check_event(c, co::Event::lost, 1);
  check_event(c, co::Event::replaced, 1);

  check_error(c.error_of(old.fetch()), co::Code::aborted, task(1), restarted ? "restarted" : "replaced");
  check_error(c.error_of(device.run("Neg", old).fetch()), co::Code::aborted, task(1));
  CHECK(c.fetch(device.run("Neg", kept)) == number(-1));
  check_all_links(c);
  CHECK(c.stats(1).contexts == 0);
}

TEST_CASE("a lost task that is still down does not fail an update", "[update]") {
  Cluster c(2);
  c.wait(c.servers[1].stop());
  const Socket down = Socket::reserve(c.servers[1].address());
  c.spec.set("worker", 2, c.add_server().address());
  c.wait(c.ctx.update(c.spec));
  CHECK(c.ctx.view_id() == 1);
  CHECK_FALSE(c.worker(1).alive());
  CHECK(c.fetch(c.worker(2).put(number(1)).to(c.worker(0))) == number(1));
  check_error(c.error_of(c.worker(1).put(number(1)).to(c.worker(2)).fetch()), co::Code::unavailable, task(1));
}

TEST_CASE("an update that fails or is cancelled leaves the old view in force", "[update][cancel]") {
  const Socket down = Socket::reserve();
  const bool cancelled = GENERATE(false, true);
  Cluster c(2, {.connect_timeout = cancelled ? patience : 2s});
  const co::Handle kept = c.worker(1).put(number(1));
  co::ClusterSpec next = c.spec;
  next.erase("worker", 1);
  next.set("worker", 2, c.add_server().address());
  next.set("worker", 3, down.address());

  Pending update = c.start(c.ctx.update(next));
  if (cancelled) {
    c.await_stats(2, has_a_context);
    update.cancel();
    check_error(update.error(), co::Code::cancelled);
  } else {
    check_error(update.error(), co::Code::unavailable, task(3), down.address());
  }
  CHECK(c.ctx.view_id() == 0);
  CHECK(c.ctx.cluster() == c.spec);
  c.await_stats(2, serves_nobody);
  CHECK(c.fetch(kept.to(c.worker(0))) == number(1));

  c.add_server({.listen = down.address()});
  c.wait(c.ctx.update(next));
  CHECK(c.ctx.view_id() == 1);
  check_all_links(c);
}

TEST_CASE("close ends an update that waits", "[update][close]") {
  const Socket silent = Socket::listen();
  Cluster c(1, {.connect_timeout = 2 * patience});
  c.spec.set("worker", 1, c.add_server().address());
  c.spec.set("worker", 2, silent.address());
  Pending update = c.start(c.ctx.update(c.spec));
  Pending queued = c.start(c.ctx.update(c.spec));
  c.await_stats(1, has_a_context);
  c.wait(c.ctx.close());
  check_error(update.error(), co::Code::aborted, "closed");
  check_error(queued.error(), co::Code::aborted, "closed");
  c.await_stats(1, serves_nobody);
}

TEST_CASE("updates take turns, and a task's earlier membership cannot harm its present one", "[update]") {
  Cluster c(2);
  co::ClusterSpec without = c.spec;
  without.erase("worker", 1);
  std::vector<co::Async<>> updates;
  updates.reserve(20);
  for (int i = 0; i < 20; ++i) updates.push_back(c.ctx.update(i % 2 == 0 ? without : c.spec));
  c.worker(0).put(ramp(8U << 20U)).to(c.worker(1));
  c.wait(co::all(std::move(updates)));
  CHECK(c.ctx.view_id() == 20);
  REQUIRE(c.ctx.cluster() == c.spec);
  check_all_links(c);
  CHECK(c.stats(1).contexts == 1);
  c.await_stats(1, holds_nothing);
}

TEST_CASE("two servers may swap their tasks", "[update]") {
  Cluster c(2);
  check_all_links(c);
  c.wait(c.ctx.update(co::ClusterSpec::parse("worker=" + c.servers[1].address() + "," + c.servers[0].address())));
  check_all_links(c);
  CHECK(c.stats(0).contexts == 1);
}

TEST_CASE("a worker that dies during an update leaves a view that a retry mends", "[update]") {
  const Socket late = Socket::reserve();
  Cluster c(2, {.connect_timeout = 5s});
  c.spec.set("worker", 2, c.add_server().address());
  c.spec.set("worker", 3, late.address());
  Pending update = c.start(c.ctx.update(c.spec));
  c.await_stats(2, has_a_context);

  const int victim = GENERATE(1, 2);
  const std::string address = c.servers[victim].address();
  c.wait(c.servers[victim].stop());
  const Socket down = Socket::reserve(address);
  c.add_server({.listen = late.address()});
  if (victim == 1) {
    update.get();
    CHECK_FALSE(c.worker(1).alive());
    check_error(c.error_of(c.worker(1).put(number(1)).to(c.worker(3)).fetch()), co::Code::unavailable, task(1));
  } else {
    check_error(update.error(), co::Code::unavailable, task(2));
    CHECK(c.ctx.view_id() == 0);
    c.await_stats(3, serves_nobody);
  }
  c.add_server({.listen = address});
  c.wait(c.ctx.update(c.spec));
  check_all_links(c);
}
