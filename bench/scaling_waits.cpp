// The trials of `scaling` for waits, cancellations, registrations and queues.

#include <fmt/format.h>

#include <deque>
#include <functional>

#include "scaling_trials.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;
using Timed = co::Async<Microseconds>;

constexpr const char* client = "/job:client";

template <class T>
co::Async<> ignore(co::Async<T> wait) {
  co_await std::move(wait);
}

co::Async<> count_cancelled(co::Async<> wait, int* begun, int* cancelled) {
  ++*begun;
  try {
    co_await std::move(wait);
  } catch (const co::Error& error) {
    *cancelled += error.code() == co::Code::cancelled ? 1 : 0;
  }
}

/// Begins `count` waits, and cancels them one by one in a scattered order.
Timed cancel_each(int count, std::function<co::Async<>(int)> make) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  const Clock::time_point start = Clock::now();
  int begun = 0;
  int cancelled = 0;
  std::deque<co::Scope> scopes;
  for (int i = 0; i < count; ++i) scopes.emplace_back(executor).spawn(count_cancelled(make(i), &begun, &cancelled));
  while (begun != count) co_await co::sleep(0s);
  for (std::size_t i = 0; i < scopes.size(); ++i) {
    co::Scope& scope = scopes[i * 7919 % scopes.size()];
    scope.cancel();
    co_await co::attempt(scope.join());
  }
  require(cancelled == count, "some waits were not cancelled");
  co_return Clock::now() - start;
}

Timed sleeps(co::Context /*ctx*/, co::Handle /*a*/, int count) {
  return cancel_each(count, [](int) { return co::sleep(1h); });
}

co::Async<> fail_at_once() {
  throw co::Error(co::Code::aborted, "as asked");
  co_return;
}

Timed siblings(co::Context /*ctx*/, co::Handle /*a*/, int count) {
  const Clock::time_point start = Clock::now();
  std::vector<co::Async<>> children;
  children.push_back(fail_at_once());
  for (int i = 0; i < count; ++i) children.push_back(co::sleep(1h));
  const co::Result<> ended = co_await co::attempt(co::all(std::move(children)));
  require(!ended, "the first child's error was lost");
  co_return Clock::now() - start;
}

Timed receives(co::Context ctx, co::Handle /*a*/, int count) {
  return cancel_each(count, [ctx](int) { return ignore(ctx.rendezvous().recv(client, "never")); });
}

Timed channels(co::Context ctx, co::Handle /*a*/, int count) {
  return cancel_each(count, [ctx](int i) { return ignore(ctx.rendezvous().recv(client, std::to_string(i))); });
}

Timed sends(co::Context ctx, co::Handle /*a*/, int count) {
  const co::Step step = ctx.step();
  const co::Rendezvous full = step.rendezvous();
  co_await full.send(client, "full", co::Tensor::empty(co::DType::u8, {co::Limits().channel_bytes}));
  const std::function<co::Async<>(int)> send = [full](int) { return full.send(client, "full", matrix()); };
  co_return co_await cancel_each(count, send);
}

Timed values(co::Context ctx, co::Handle /*a*/, int count) {
  const co::Rendezvous queue = ctx.rendezvous();
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < count; ++i) co_await queue.send(client, "queue", co::Tensor::scalar(i));
  for (int i = 0; i < count; ++i) check_result(co_await queue.recv(client, "queue"), co::Tensor::scalar(i));
  co_return Clock::now() - start;
}

Timed events(co::Context ctx, co::Handle /*a*/, int count) {
  return cancel_each(count, [ctx](int) { return ignore(ctx.next_event()); });
}

/// `wait(handle)` is for a result that never comes.
Timed cancel_on_stuck(co::Context ctx, co::Handle a, int count, std::function<co::Async<>(const co::Handle&)> wait) {
  const co::Step step = ctx.step();
  const co::Handle stuck = step.device(a.device()).run("Receive");
  const std::function<co::Async<>(int)> make = [&](int) { return wait(stuck); };
  const Microseconds elapsed = co_await cancel_each(count, make);
  step.cancel();
  co_await co::attempt(step.end());
  co_await co::attempt(ctx.sync());
  co_return elapsed;
}

Timed fetches(co::Context ctx, co::Handle a, int count) {
  return cancel_on_stuck(std::move(ctx), std::move(a), count, [](const co::Handle& stuck) { return stuck.ready(); });
}

Timed syncs(co::Context ctx, co::Handle a, int count) {
  return cancel_on_stuck(ctx, std::move(a), count, [ctx](const co::Handle& /*stuck*/) { return ctx.sync(); });
}

Timed mail(co::Context /*ctx*/, co::Handle /*a*/, int count) {
  const co::Server server = co_await co::Server::start();
  const std::function<co::Async<>(int)> receive = [box = server.mailbox("empty")](int) { return ignore(box.recv()); };
  co_return co_await cancel_each(count, receive);
}

Timed posts(co::Context ctx, co::Handle a, int count) {
  const co::Device worker = a.device();
  const Clock::time_point start = Clock::now();
  // The mailbox fills, and the rest of the posts wait on the worker until their step is cancelled.
  const co::Step step = ctx.step();
  const std::function<co::Async<>(int)> post = [&](int) { return step.device(worker).post("full", matrix()); };
  while (co_await worker.try_post("full", matrix())) {
  }
  co_await cancel_each(count, post);
  step.cancel();
  co_await co::attempt(step.end());
  co_return Clock::now() - start;
}

Timed variables(co::Context ctx, co::Handle a, int count) {
  const co::Device worker = a.device();
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < count; ++i) worker.variable(std::to_string(i), a);
  co_await ctx.sync();
  for (int i = 0; i < count; ++i) worker.drop_resource(std::to_string(i), co::Lifetime::context);
  co_await ctx.sync();
  const Microseconds elapsed = Clock::now() - start;
  const co::Stats after = co_await ctx.stats(worker.name());
  require(after.resources == 0, "some variables are left");
  co_return elapsed;
}

Timed registrations(co::Context /*ctx*/, co::Handle /*a*/, int count) {
  const Clock::time_point start = Clock::now();
  co::Registry ops;
  for (int i = 0; i < count; ++i) ops.add(fmt::format("Op{}", i * 7919LL % count), [](co::Tensor x) { return x; });
  require(ops.contains("Op0"), "an op is missing");
  co_return Clock::now() - start;
}

/// Two peers in this process.
co::Async<std::vector<co::Server>> start_peers() {
  co::Server probe = co_await co::Server::start();
  const std::string address = probe.address();
  co_await probe.stop();
  std::vector<co::Async<co::Server>> starts;
  for (const int rank : {0, 1}) {
    starts.push_back(
        co::Server::start({.task = co::DeviceName::of_task("worker", rank), .meet_at = address, .cluster_size = 2}));
  }
  co_return co_await co::all(std::move(starts));
}

Timed collectives(co::Context /*ctx*/, co::Handle /*a*/, int count) {
  const std::vector<co::Server> peers = co_await start_peers();
  const auto groups = co_await co::all(peers[0].session().group("all"), peers[1].session().group("all"));
  const Clock::time_point start = Clock::now();
  const std::function<co::Async<>(int)> run_ahead = [&](int) { return std::get<0>(groups).barrier(); };
  co_await cancel_each(count, run_ahead);
  for (int i = 0; i < count; ++i) co_await std::get<1>(groups).barrier();
  co_return Clock::now() - start;
}

Timed groups(co::Context /*ctx*/, co::Handle /*a*/, int count) {
  const std::vector<co::Server> peers = co_await start_peers();
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < count; ++i) {
    const std::string name = std::to_string(i);
    co_await co::all(peers[0].session().group(name), peers[1].session().group(name));
  }
  co_return Clock::now() - start;
}

Timed ended_steps(co::Context /*ctx*/, co::Handle /*a*/, int count) {
  const std::vector<co::Server> peers = co_await start_peers();
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < count; ++i) {
    peers[0].session().end_step(static_cast<co::StepId>(2 * (i * 7919LL % count)));
    if (i % 1000 == 0) co_await co::sleep(0s);
  }
  const co::Stats stats = co_await peers[0].stats();
  require(std::cmp_equal(stats.ended_step_runs, count), "some steps did not end");
  co_return Clock::now() - start;
}

constexpr std::array trials{
    Trial{"sleep", "sleeps, cancelled one by one", 2'000, sleeps},
    Trial{"sibling", "children of an `all` whose first fails", 2'000, siblings},
    Trial{"receive", "receives on one channel, cancelled one by one", 2'000, receives},
    Trial{"channel", "receives on a channel each, cancelled one by one", 2'000, channels},
    Trial{"send", "sends on a full channel, cancelled one by one", 2'000, sends},
    Trial{"value", "values in one channel", 5'000, values},
    Trial{"event", "waits for an event, cancelled one by one", 2'000, events},
    Trial{"fetch", "waits for one result, cancelled one by one", 2'000, fetches},
    Trial{"sync", "calls of sync, cancelled one by one", 2'000, syncs},
    Trial{"mail", "receives from a mailbox, cancelled one by one", 2'000, mail},
    Trial{"post", "posts to a full mailbox, cancelled", 1'000, posts},
    Trial{"variable", "variables, made and dropped", 2'000, variables},
    Trial{"op", "ops in a registry", 2'000, registrations},
    Trial{"collective", "collectives ahead of the other rank, cancelled one by one", 2'000, collectives},
    Trial{"group", "open groups", 500, groups},
    Trial{"ended_step", "ended steps with gaps between their ids", 20'000, ended_steps},
};

}  // namespace

std::span<const Trial> wait_trials() { return trials; }

}  // namespace bench
