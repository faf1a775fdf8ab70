// Groups inside kernels, and what a context's collectives and steps cost.

#include <coterie/client/collectives.hpp>
#include <coterie/client/ops.hpp>

#include <array>
#include <set>

#include "support/cluster.hpp"
#include "support/gate.hpp"

namespace {

co::Async<co::Tensor> total_kernel(co::Call& call, co::Tensor x) {
  const std::vector<co::DeviceName> members{call.attr<std::string>("among", "/job:worker")};
  const co::Group workers = co_await call.group(call.attr<std::string>("group", "workers"), members);
  co_return co_await workers.all_reduce(std::move(x));
}

co::Async<co::Tensor> place_kernel(co::Call& call) {
  std::vector<co::DeviceName> members;
  if (call.has_attr("with_client")) members = {"/job:client", "/job:worker"};
  const co::Group group = co_await call.group(members.empty() ? "default" : "everyone", members);
  co_return co::Tensor::of<int>({3}, {group.rank(), group.size(), static_cast<int>(group.generation())});
}

/// Keeps its group in a resource, as a kernel should not.
co::Async<co::Tensor> kept_kernel(co::Call& call) {
  co::Group group = co_await call.group("kept");
  const auto first = call.resource<co::Group>("kept", co::Lifetime::context, [&] { return group; });
  co_return co_await first->all_reduce(number(1));
}

co::Registry group_ops(co::Registry ops = co::Registry::standard()) {
  ops.add("Total", total_kernel);
  ops.add("Place", place_kernel);
  ops.add("Kept", kept_kernel);
  return ops;
}

/// Runs the op on each worker of the cluster, whose argument is `10 * index + 1` everywhere in a tensor of `bytes`.
template <class... Attributes>
std::vector<co::Handle> total_on_all(const Cluster& c, std::size_t bytes, const Attributes&... attributes) {
  std::vector<co::Handle> totals;
  for (const co::Device& device : c.ctx.devices())
    totals.push_back(device.run("Total", ramp(bytes, (10 * *device.name().task()) + 1), attributes...));
  return totals;
}

void check_totals(const Cluster& c, int first) {
  for (const std::size_t bytes : {std::size_t{8}, std::size_t{1} << 20U}) {
    const std::vector<co::Handle> totals = total_on_all(c, bytes);
    const co::Tensor result = c.fetch(totals[0]);
    CHECK(result.values<int>().front() == first);
    CHECK(result.values<int>().back() == first + static_cast<int>(totals.size() * (result.size() - 1)));
    for (const co::Handle& total : totals) CHECK(c.fetch(total) == result);
  }
}

co::Tensor place(int rank, int size, int generation) { return co::Tensor::of<int>({3}, {rank, size, generation}); }

}  // namespace

TEST_CASE("kernels form a group, which follows the cluster through updates", "[groups]") {
  const co::ServerOptions options{.ops = group_ops()};
  Cluster c(2, {}, options);
  check_totals(c, 1 + 11);

  c.spec.set("worker", 2, c.add_server(options).address());
  c.wait(c.ctx.update(c.spec));
  check_totals(c, 1 + 11 + 21);

  c.spec.erase("worker", 0);
  c.wait(c.ctx.update(c.spec));
  check_totals(c, 11 + 21);
  const std::array places{c.worker(1).run("Place"), c.worker(2).run("Place")};
  CHECK(c.fetch(places[0]) == place(0, 2, 2));
  CHECK(c.fetch(places[1]) == place(1, 2, 2));
  c.wait(c.ctx.sync());
}

TEST_CASE("the client's task is in a kernel's group only if its job is named", "[groups]") {
  const Cluster c(2, {.ops = group_ops()}, {.ops = group_ops()});
  const auto with_client = co::attr("with_client", true);
  const std::array places{c.ctx.local().run("Place", with_client), c.worker(0).run("Place", with_client),
                          c.worker(1).run("Place", with_client)};
  for (int rank = 0; rank < 3; ++rank) CHECK(c.fetch(places.at(rank)) == place(rank, 3, 0));
  check_error(c.error_of(c.ctx.local().run("Place").ready()), co::Code::invalid_argument, "leave this task out");
  check_error(c.error_of(c.worker(0).run("Total", number(1), co::attr("among", "/job:ps")).ready()),
              co::Code::not_found, "/job:ps");
}

TEST_CASE("ops that were issued before an update finish in the old generation", "[groups]") {
  const Gate gate;
  const co::ServerOptions options{.ops = group_ops(gate.added_to()), .threads = 2};
  Cluster c(2, {}, options);
  const std::array old{c.worker(0).run("Total", number(1)),
                       c.worker(1).run("Total", c.worker(1).run("Hold", number(2)))};
  c.spec.set("worker", 2, c.add_server(options).address());
  c.wait(c.ctx.update(c.spec));
  check_totals(c, 1 + 11 + 21);
  gate.open();
  for (const co::Handle& total : old) CHECK(c.fetch(total) == number(3));
}

TEST_CASE("a group that a kernel keeps ends at the next update, and says so", "[groups]") {
  const Cluster c(2, {}, {.ops = group_ops()});
  const auto run_kept = [&] { return std::array{c.worker(0).run("Kept"), c.worker(1).run("Kept")}; };
  for (const co::Handle& count : run_kept()) CHECK(c.fetch(count) == number(2));
  c.wait(c.ctx.update(c.spec));
  for (const co::Handle& count : run_kept()) check_error(c.error_of(count.ready()), co::Code::aborted, "Call::group");
}

TEST_CASE("a lost member fails a kernel's collective, until an update", "[groups]") {
  const Gate gate;
  const co::ServerOptions options{.ops = group_ops(gate.added_to()), .threads = 2};
  Cluster c(3, {}, options);
  if (GENERATE(false, true)) check_totals(c, 1 + 11 + 21);  // else the loss comes while the group is formed
  const std::array waiting{c.worker(0).run("Total", number(1)), c.worker(1).run("Total", number(1))};
  c.wait(c.servers[2].stop());
  for (const co::Handle& total : waiting) check_error(c.error_of(total.ready()), co::Code::unavailable, task(2));
  eventually([&] { return !c.worker(2).alive(); });
  for (const co::Handle& total : total_on_all(c, 8))
    check_error(c.error_of(total.ready()), co::Code::unavailable, task(2));

  c.spec.set("worker", 2, c.add_server(options).address());
  c.wait(c.ctx.update(c.spec));
  check_totals(c, 1 + 11 + 21);
}

TEST_CASE("kernels that give a group different members are refused, and may try again", "[groups]") {
  co::Registry ops = group_ops();
  ops.add("Pair", [](co::Call& call) {
    return [](co::Async<co::Group> group) -> co::Async<> {
      co_await std::move(group);
    }(call.group("workers", {task(0), task(1)}));
  });
  const Cluster c(3, {}, {.ops = ops});
  const std::array differing{c.worker(0).run("Pair"), c.worker(1).run("Total", number(1))};
  for (const co::Handle& result : differing)
    check_error(c.error_of(result.ready()), co::Code::invalid_argument, "other members");
  check_totals(c, 1 + 11 + 21);
}

TEST_CASE("an inline kernel may start a collective while other ops are ready", "[groups]") {
  co::Registry ops = group_ops();
  const auto start_barrier = [](co::Call& call, const co::Tensor& x) {
    const auto group = call.resource<co::Group>("kept", co::Lifetime::context, [] { return co::Group(); });
    const co::Async<> unawaited = group->barrier();
    return x;
  };
  ops.add("Start", start_barrier, {.run_inline = true});
  const Cluster c(1, {}, {.ops = ops});
  const co::Handle first = c.worker(0).run("Kept");
  std::vector<co::Handle> results;
  results.reserve(8);
  for (int i = 0; i < 8; ++i) results.push_back(c.worker(0).run("Start", number(i), co::after(first)));
  for (int i = 0; i < 8; ++i) CHECK(c.fetch(results.at(i)) == number(i));
}

TEST_CASE("each step has an order of collectives of its own, which ends with it", "[groups][step]") {
  const Cluster c(2, {}, {.ops = group_ops()});
  const std::array steps{c.ctx.step(), c.ctx.step(), c.ctx.step()};
  const auto total = [&](int step, int worker, int value) {
    return steps.at(step).device(task(worker)).run("Total", number(value));
  };
  const std::array totals{total(0, 0, 1), total(1, 1, 10), total(1, 0, 20), total(0, 1, 2)};
  const co::Handle alone = total(2, 0, 5);
  CHECK(c.fetch(totals[0]) == number(3));
  CHECK(c.fetch(totals[1]) == number(30));
  steps[2].cancel();
  check_error(c.error_of(alone.ready()), co::Code::cancelled);
  for (const co::Step& step : steps) c.wait(step.end());
  for (const std::size_t server : {0, 1})
    c.await_stats(server, [](const co::Stats& stats) { return stats.steps + stats.pending_ops == 0; });
  check_totals(c, 1 + 11);
}

TEST_CASE("a client's collective is one instruction for each member", "[collectives]") {
  constexpr int workers = 4;
  const Gate gate;
  const Cluster c(workers, {}, {.ops = gate.added_to(), .threads = 2});
  std::vector<co::Handle> members{c.worker(0).run("Hold", number(0))};
  for (int worker = 1; worker < workers; ++worker) members.push_back(c.worker(worker).put(number(worker)));
  const std::vector<co::Handle> sums = co::ops::all_reduce(members);
  for (int worker = 1; worker < workers; ++worker) CHECK(c.wait(c.ctx.stats(task(worker))).handles == 2);
  for (int worker = 1; worker < workers; ++worker) CHECK(c.stats(worker).pending_ops == 1);

  const co::TaskStatus status = c.wait(c.servers[1].status());
  REQUIRE(status.waits.size() == 1);
  CHECK(status.waits[0].what == "all_reduce, running");
  CHECK(std::ranges::count(status.waits[0].awaited, co::DeviceName(task(0))) == 1);
  gate.open();
  for (const co::Handle& sum : sums) CHECK(c.fetch(sum) == number(6));
}

TEST_CASE("collectives of ops and of kernels are on the timeline", "[collectives][tracing]") {
  const Cluster c(2, {}, {.ops = group_ops()});
  c.wait(c.ctx.start_tracing());
  co::ops::all_gather(total_on_all(c, 8));
  c.wait(c.ctx.sync());
  const co::Timeline timeline = c.wait(c.ctx.collect_trace());
  std::multiset<std::tuple<std::string, std::string, std::uint64_t>> seen;
  for (const co::Timeline::Event& event : timeline.events) {
    if (event.kind == co::Timeline::Event::Kind::collective)
      seen.emplace(event.name, timeline.places[event.place].str(), event.bytes);
  }
  CHECK(seen == decltype(seen){{"all_reduce", task(0), 8},
                               {"all_reduce", task(1), 8},
                               {"all_gather", task(0) + "/device:CPU:0", 16},
                               {"all_gather", task(1) + "/device:CPU:0", 16}});
}

TEST_CASE("the end of a step waits only for the tasks that have its ops", "[step]") {
  co::Runtime paused_loop;
  Cluster c;
  c.spec.set("worker", 0, c.add_server().address());
  c.spec.set("worker", 1, c.servers.emplace_back(paused_loop.wait(co::Server::start({}))).address());
  c.connect({.peer_timeout = 0s});
  const co::Step untouched = c.ctx.step();
  const co::Step touched = c.ctx.step();
  const co::Function bound = c.ctx.trace("bound", [&] { return touched.device(task(1)).run("Neg", number(1)); });
  c.wait(untouched.rendezvous().send(task(1), "unread", ramp(1024)));
  c.await_stats(1, [](const co::Stats& stats) { return stats.buffered_bytes == 1024; });

  std::promise<void> resume;
  asio::post(paused_loop.executor(), [resumed = resume.get_future().share()] { resumed.wait_for(patience); });
  const co::Handle result = untouched.device(task(0)).run("Neg", number(1));
  c.wait(untouched.end());
  CHECK(c.fetch(result) == number(-1));
  bound.call_all();
  Pending<> ending = c.start(touched.end());
  c.wait(co::sleep(30ms));
  CHECK_FALSE(ending.done());

  resume.set_value();
  ending.get();
  c.await_stats(1, [](const co::Stats& stats) { return stats.buffered_bytes + stats.steps == 0; });
}
