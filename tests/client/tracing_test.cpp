// Tracing: what is recorded, by step, in bounded buffers and on one clock.

#include <coterie/base/loop.hpp>
#include <coterie/client/ops.hpp>

#include <algorithm>
#include <set>
#include <sstream>

#include <asio/executor_work_guard.hpp>
#include <nlohmann/json.hpp>

#include "support/cluster.hpp"

namespace tracing_test {
namespace {

using co::Code;
using co::Timeline;
using Event = Timeline::Event;

std::vector<Event> named(const Timeline& timeline, std::string_view name) {
  std::vector<Event> found;
  std::ranges::copy_if(timeline.events, std::back_inserter(found),
                       [&](const Event& event) { return event.name == name; });
  return found;
}

Event the_one(const Timeline& timeline, std::string_view name) {
  const std::vector<Event> found = named(timeline, name);
  INFO("events named " << name);
  REQUIRE(found.size() == 1);
  return found[0];
}

co::Async<> send_to_client(co::Call& call, co::Tensor x) {
  co_await call.rendezvous().send(client_task(), call.attr<std::string>("channel"), x);
}

co::ServerOptions traced_worker() {
  co::Registry ops = co::Registry::standard();
  ops.add("Tell", send_to_client);
  ops.add("Nap", [] { std::this_thread::sleep_for(20ms); });
  return {.ops = ops, .threads = 2};
}

/// Another machine's clock.
class ClockAhead final : public co::detail::Clock {
 public:
  co::detail::Instant now() const override { return real_->now() + lead; }
  Alarm set_alarm(const asio::any_io_executor& executor, co::detail::Instant when,
                  std::function<void()> ring) override {
    return real_->set_alarm(executor, when - lead, std::move(ring));
  }

 private:
  static constexpr std::chrono::hours lead{5};
  std::shared_ptr<co::detail::Clock> real_ = co::detail::system_clock();
};

}  // namespace

TEST_CASE("a step's trace has its ops and transfers from every task, with their sizes", "[tracing]") {
  const Cluster cluster(2, {}, traced_worker());
  check_error(cluster.error_of(cluster.ctx.collect_trace()), Code::failed_precondition, "start_tracing");
  check_error(cluster.error_of(cluster.ctx.start_tracing({.capacity = 0})), Code::invalid_argument, "capacity");
  cluster.fetch(cluster.worker(0).run("Neg", number(1)));
  cluster.wait(cluster.ctx.start_tracing());

  const co::Step step = cluster.ctx.step();
  const co::Step other = cluster.ctx.step();
  const co::Handle doubled = step.device(task(0)).run("Square", ramp(400'000));
  const co::Handle sum = step.device(task(1)).run("Sum", doubled);
  cluster.fetch(sum);
  cluster.wait(step.device(task(1)).run("Tell", sum, co::attr("channel", "news")).ready());
  cluster.error_of(other.device(task(0)).run("Div", number(1), number(0)).fetch());
  cluster.wait(cluster.ctx.stop_tracing());
  cluster.fetch(step.device(task(0)).run("Abs", number(1)));

  const Timeline timeline = cluster.wait(cluster.ctx.collect_trace(step.id()));
  CHECK(timeline.dropped == 0);
  CHECK(timeline.missing.empty());
  CHECK(std::ranges::is_sorted(timeline.events, {}, &Event::start));
  CHECK(std::ranges::count(timeline.events, step.id(), &Event::step) == std::ssize(timeline.events));
  const auto check_route = [&](const Event& event, const std::string& from, const std::string& to, std::size_t bytes) {
    CHECK(event.kind == Event::Kind::transfer);
    CHECK(timeline.places.at(event.source).str() == from);
    CHECK(timeline.places.at(event.place).str() == to);
    CHECK(event.bytes == bytes);
    CHECK(event.duration > 0s);
  };
  const Event put = the_one(timeline, "put");
  const Event square = the_one(timeline, "Square");
  const Event copy = the_one(timeline, "copy");
  const Event summed = the_one(timeline, "Sum");
  check_route(put, client_task(), task(0), 400'000);
  check_route(copy, task(0), task(1), 400'000);
  check_route(named(timeline, "fetch").at(0), task(1), client_task(), 4);
  check_route(the_one(timeline, "news"), task(1), client_task(), 4);
  CHECK(timeline.places.at(square.place).str() == task(0) + "/device:CPU:0");
  CHECK(square.bytes == 400'000);
  CHECK(put.start + put.duration <= square.start);
  CHECK(square.start + square.duration <= copy.start);
  CHECK(copy.start + copy.duration <= summed.start);
  CHECK(named(timeline, "Abs").empty());

  const Timeline rest = cluster.wait(cluster.ctx.collect_trace());
  CHECK(the_one(rest, "Div").failed);
  CHECK(std::ranges::count(rest.events, other.id(), &Event::step) == std::ssize(rest.events));
  CHECK(cluster.wait(cluster.ctx.collect_trace()).events.empty());
}

TEST_CASE("a function's ops and transfers are traced under the step of its call", "[tracing]") {
  const Cluster cluster(2);
  const co::Function both = cluster.ctx.trace("both", [&](const co::Handle& x) {
    return cluster.worker(1).run("Abs", cluster.worker(0).run("Neg", cluster.worker(0).run("Square", x)));
  });
  const co::Handle input = cluster.worker(0).put(number(3));
  cluster.wait(input.ready());
  cluster.wait(cluster.ctx.start_tracing());
  const co::Step step = cluster.ctx.step();
  CHECK(cluster.fetch(both.in(step)(input)) == number(9));

  const Timeline timeline = cluster.wait(cluster.ctx.collect_trace(step.id()));
  CHECK(timeline.events.size() == 4);
  CHECK(the_one(timeline, "Neg").ops == 2);
  CHECK(the_one(timeline, "copy").bytes == 4);
}

TEST_CASE("a full buffer counts what it drops, and a collection makes room", "[tracing]") {
  co::ServerOptions server;
  const bool by_quota = GENERATE(false, true);
  if (by_quota) server.quotas.trace_events = 40'000;
  const Cluster cluster(1, {}, server);
  co::Handle x = cluster.worker(0).put(number(1));
  cluster.wait(x.ready());
  cluster.wait(cluster.ctx.start_tracing({.capacity = by_quota ? 1'000'000U : 40'000U}));
  for (const int ops : {40'100, 5}) {
    for (int i = 0; i < ops; ++i) x = co::ops::neg(x);
    cluster.wait(cluster.ctx.sync());
    const Timeline timeline = cluster.wait(cluster.ctx.collect_trace());
    CHECK(std::ssize(timeline.events) == std::min(ops, 40'000));
    CHECK(std::cmp_equal(timeline.dropped, ops - std::min(ops, 40'000)));
    CHECK(timeline.missing.empty());
  }
}

TEST_CASE("a task that joins is traced, and one that is lost is named", "[tracing]") {
  Cluster cluster(1);
  cluster.wait(cluster.ctx.start_tracing());
  cluster.spec.set("worker", 1, cluster.add_server().address());
  cluster.wait(cluster.ctx.update(cluster.spec));
  cluster.fetch(cluster.worker(1).run("Neg", number(1)));
  cluster.wait(cluster.servers[0].stop());

  const Timeline timeline = cluster.wait(cluster.ctx.collect_trace());
  CHECK(timeline.places.at(the_one(timeline, "Neg").place).task() == 1);
  CHECK(timeline.missing == std::vector<co::DeviceName>{task(0)});
  cluster.wait(cluster.ctx.close());
  check_error(cluster.error_of(cluster.ctx.collect_trace()), Code::aborted, "closed");
}

TEST_CASE("a task whose clock is hours ahead is aligned with the client", "[tracing]") {
  asio::io_context elsewhere;
  co::detail::Loop::of(elsewhere)->replace_sources(std::make_shared<ClockAhead>(), co::detail::system_random());
  const auto work = asio::make_work_guard(elsewhere);
  const std::jthread thread([&](const std::stop_token& token) {
    const std::stop_callback stop(token, [&] { elsewhere.stop(); });
    elsewhere.run();
  });
  Cluster cluster;
  const co::Server server = Pending(elsewhere.get_executor(), co::Server::start(traced_worker())).get();
  cluster.spec.set("worker", 0, server.address());
  cluster.connect();
  cluster.wait(cluster.ctx.start_tracing());
  cluster.fetch(cluster.ctx.local().run("Neg", number(1)));
  cluster.wait(cluster.worker(0).run("Nap").ready());
  cluster.fetch(cluster.ctx.local().run("Abs", number(1)));

  const Timeline timeline = cluster.wait(cluster.ctx.collect_trace());
  const Event nap = the_one(timeline, "Nap");
  CHECK(timeline.clock_error > 0s);
  CHECK(timeline.clock_error < patience);
  CHECK(nap.duration >= 20ms - (2 * timeline.clock_error));
  CHECK(the_one(timeline, "Neg").start <= nap.start + timeline.clock_error);
  CHECK(nap.start + nap.duration <= the_one(timeline, "Abs").start + timeline.clock_error);
  cluster.wait(server.stop());
}

TEST_CASE("a trace is valid JSON whatever the names, and no row's events overlap", "[tracing]") {
  Timeline timeline{.places = {task(0) + "/device:CPU:0", task(0), client_task()}, .dropped = 3, .missing = {task(1)}};
  timeline.events = {
      {.name = "quote\" slash\\ \x1b[2J\n\xff caf\xc3\xa9 \xe2\x80\xae", .start = -1us, .duration = 10us},
      {.name = "beside", .start = 1us, .duration = 2500ns, .ops = 2, .failed = true},
      {.name = "after", .start = 20us},
      {.kind = Event::Kind::transfer, .name = "put", .place = 1, .source = 2, .step = 7, .start = 21us, .bytes = 9},
  };
  std::ostringstream out;
  timeline.write_json(out);

  const nlohmann::json json = nlohmann::json::parse(out.str());
  std::vector<nlohmann::json> spans;
  std::set<std::string> labels;
  for (const nlohmann::json& event : json.at("traceEvents")) {
    if (event.at("ph") == "X") spans.push_back(event);
    if (event.at("ph") == "M") labels.insert(event.at("args").at("name").get<std::string>());
  }
  REQUIRE(spans.size() == 4);
  CHECK(spans[0]["name"] == "quote\" slash\\ \\x1b[2J\\x0a\\xff caf\xc3\xa9 \\xe2\\x80\\xae");
  CHECK(spans[0]["ts"] == 0.0);
  CHECK(spans[1]["dur"] == 2.5);
  CHECK(spans[1]["args"]["failed"] == true);
  CHECK(spans[0]["tid"] != spans[1]["tid"]);
  CHECK(spans[2]["tid"] == spans[1]["tid"]);
  CHECK(spans[3]["pid"] == spans[0]["pid"]);
  CHECK(spans[3]["args"]["step"] == 7);
  CHECK(labels == std::set<std::string>{task(0), "CPU:0", "from " + client_task()});
  CHECK(json["otherData"]["dropped"] == 3);

  out.setstate(std::ios::badbit);
  check_error(error_of([&] { timeline.write_json(out); }), Code::data_loss);
}

}  // namespace tracing_test
