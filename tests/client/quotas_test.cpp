// What a server refuses past its quotas, and a client past its limits on functions. Each goes on working afterwards.

#include <coterie/client/ops.hpp>

#include <fmt/format.h>

#include "link/link.hpp"
#include "support/cluster.hpp"

namespace quotas_test {
namespace {

using co::Code;
using co::Handle;

co::ServerOptions with(co::Quotas quotas) {
  co::ServerOptions options;
  options.quotas = quotas;
  options.max_memory = std::size_t{64} << 20U;
  return options;
}

void check_serves(const Cluster& cluster) {
  CHECK(cluster.fetch(cluster.worker(0).run("MatMul", matrix_m(), matrix_m())) == m_times_m());
}

co::Function chain_of(const Cluster& cluster, int ops) {
  return cluster.ctx.trace("chain", [&](Handle x) {
    for (int i = 0; i < ops; ++i) x = cluster.worker(0).run("Neg", x);
    return x;
  });
}

co::Function nest(const co::Context& ctx, int depth) {
  return ctx.trace("nest", [&](const Handle& x) { return depth == 1 ? co::ops::neg(x) : nest(ctx, depth - 1)(x); });
}

/// Sends `batch` as a client that ignores the quotas, and gives the reason for which its link ends.
co::Async<std::string> overstep(std::string address, co::detail::Batch batch) {
  using namespace co::detail;
  const LinkHold hold = co_await Link::dial(address, LinkOptions());
  const std::shared_ptr<Link>& link = hold.link();
  View view{.next_member = 2, .members = {{.task = client_task()}, {.id = 1, .task = task(0)}}};
  const CreateContext request{.settings = {.context = 1}, .member = 1, .view = std::make_shared<View>(std::move(view))};
  co_await link->call(request);
  link->own({[](DataMessage&&) {}, [] {}, [](const co::Error&) {}, std::make_shared<Allocator>()});
  link->send(std::move(batch));
  co_await link->ended();
  co_return link->error().value_or(co::Error(Code::internal, "none")).message();
}

co::Async<> attach_to(std::string address, std::uint64_t context) {
  const co::detail::LinkHold hold = co_await co::detail::Link::dial(address, co::detail::LinkOptions());
  const co::detail::Attach request{context, 2, 1};
  co_await hold.link()->call(request);
}

}  // namespace

TEST_CASE("a tensor past the quotas fails alone, however it comes", "[quotas][limits]") {
  co::ServerOptions server = with({.tensor_bytes = 100'000, .tensor_rank = 3});
  server.max_memory = 0;  // so that large tensors come by reference
  const Cluster cluster(1, {.transport = GENERATE(co::Transport::tcp, co::Transport::automatic)}, server);
  const co::Device worker = cluster.worker(0);
  const auto check_refused = [&](const Handle& handle, const char* quota) {
    check_error(cluster.error_of(handle.ready()), Code::resource_exhausted, task(0), quota);
  };
  const auto lendable = [&](const co::Shape& shape) {
    return cluster.ctx.local().run("Fill", co::attr("shape", shape), co::attr("value", 1.0));
  };
  check_refused(worker.put(ramp(100'004)), "tensor_bytes");
  check_refused(lendable({25'001}).to(worker), "tensor_bytes");
  check_refused(worker.run("Fill", co::attr("shape", {1 << 20, 1 << 20}), co::attr("value", 1.0)), "tensor_bytes");
  check_refused(worker.put(ramp(4).reshaped({1, 1, 1, 1})), "tensor_rank");
  check_refused(lendable({1, 1, 1, 20'000}).to(worker), "tensor_rank");
  CHECK(cluster.fetch(worker.put(ramp(100'000).reshaped({1, 1, 25'000}))).size() == 25'000);
  cluster.await_stats(0, holds_nothing);
}

TEST_CASE("past the quota of handles, ops fail and leave nothing, until some are dropped", "[quotas]") {
  const Cluster cluster(1, {}, with({.handles = 10}));
  const co::Function twice = chain_of(cluster, 2);
  std::vector<Handle> kept{cluster.worker(0).put(number(1))};
  for (int i = 1; i < 1000; ++i) kept.push_back(co::ops::neg(kept[0]));
  kept.push_back(cluster.worker(0).put(number(2)));
  kept.push_back(twice(kept[0]));
  check_error(cluster.error_of(cluster.ctx.sync()), Code::resource_exhausted, "the quota handles is 10");
  CHECK(cluster.fetch(kept[9]) == number(-1));
  for (const std::size_t refused : {10, 999, 1000, 1001})
    check_error(cluster.error_of(kept[refused].fetch()), Code::resource_exhausted, "handles");
  CHECK(cluster.stats(0).handles == 10);
  CHECK(cluster.stats(0).pending_ops == 0);

  kept.push_back(co::ops::neg(kept[0]));
  check_error(cluster.error_of(cluster.ctx.sync()), Code::resource_exhausted, "handles");

  kept.clear();
  cluster.await_stats(0, holds_nothing);
  Handle one_at_a_time = cluster.worker(0).put(number(1));
  for (int i = 0; i < 1000; ++i) one_at_a_time = co::ops::neg(one_at_a_time);
  CHECK(cluster.fetch(one_at_a_time) == number(1));
  check_serves(cluster);
}

TEST_CASE("a function that is too large for a task is refused before it is sent", "[quotas]") {
  const Cluster cluster(1, {}, with({.frame_bytes = 4U << 20U, .function_ops = 50}));
  const Handle x = cluster.worker(0).put(number(5));
  CHECK(cluster.fetch(chain_of(cluster, 50)(x)) == number(5));
  check_error(error_of([&] { chain_of(cluster, 51)(x); }), Code::resource_exhausted, task(0), "function_ops");

  const co::Function heavy = cluster.ctx.trace("heavy", [&](Handle y) {
    for (int i = 0; i < 3; ++i) y = cluster.worker(0).run("Neg", y, co::attr("a", std::string(900'000, 'a')));
    return y;
  });
  check_error(error_of([&] { heavy(x); }), Code::resource_exhausted, "frame_bytes");
  check_serves(cluster);
}

TEST_CASE("a trace past the limits on values and nesting throws", "[quotas]") {
  const Cluster cluster(1, {.limits = {.function_values = 20, .function_nesting = 5}});
  check_error(error_of([&] { chain_of(cluster, 20); }), Code::resource_exhausted, "function_values");
  check_error(error_of([&] { nest(cluster.ctx, 1'000'000); }), Code::resource_exhausted, "function_nesting");
  CHECK(cluster.fetch(nest(cluster.ctx, 5)(cluster.worker(0).put(number(1)))) == number(-1));
  check_serves(cluster);
}

TEST_CASE("a client that ignores the quotas loses its link, and is told which", "[quotas][limits]") {
  using namespace co::detail;
  const Cluster cluster(1, {}, with({.frame_bytes = 4U << 20U, .batch_ops = 256, .function_ops = 2, .handles = 4}));
  const auto barriers = [](std::size_t count) {
    return Program{.instructions = List<Instruction>(count, {.kind = Instruction::Kind::barrier})};
  };
  const auto check_told = [&](Batch batch, const std::string& quota) {
    const std::string why = cluster.wait(overstep(cluster.servers[0].address(), std::move(batch)));
    INFO(why);
    CHECK(why.find(quota) != std::string::npos);
  };
  check_told({.program = barriers(257)}, "batch_ops");
  check_told({.parts = {std::make_shared<Part>(Part{1, 3, barriers(3)})}}, "function_ops");
  Batch functions;
  for (Id id = 1; id <= 5; ++id) functions.parts.push_back(std::make_shared<Part>(Part{id}));
  check_told(functions, "handles");
  check_told({.releases = List<Id>(600'000, 1)}, "frame_bytes");
  cluster.await_stats(0, [](const co::Stats& stats) { return stats.contexts == 1; });
  check_serves(cluster);
}

TEST_CASE("what status and the log show of a context does not let a caller attach to it", "[limits]") {
  const Log log;
  const Cluster cluster(2, {}, {.log = log.sink()});
  const std::uint64_t shown = cluster.wait(cluster.servers[0].status()).links.at(0).context;
  CHECK(log.count(fmt::format("context {:016x}", shown)) == 2);
  check_error(cluster.error_of(attach_to(cluster.servers[0].address(), shown)), Code::aborted, "never existed");
}

}  // namespace quotas_test
