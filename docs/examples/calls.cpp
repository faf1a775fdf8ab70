// The code of docs/calls.md.

#include <coterie/coterie.hpp>

#include <iostream>

#include "support/check.hpp"

namespace co = coterie;
using namespace std::chrono_literals;
using support::check;

namespace {

constexpr co::Procedure<std::int64_t(std::string, std::vector<double>)> score{"score"};
constexpr co::Procedure<int(int)> deposit{"deposit"};

struct Episode {
  std::string name;
  std::optional<double> reward;
  co::Tensor frames;
};

co::Registry procedures() {
  co::Registry ops;
  ops.add(score, [](const std::string& name, const std::vector<double>& xs) -> std::int64_t {
    return std::ssize(name) + std::ssize(xs);
  });
  ops.add(deposit, [](co::Call& call, int amount) {
    return *call.resource<int>("balance", co::Lifetime::context, [] { return 0; }) += amount;
  });
  return ops;
}

co::Async<> use_device(co::Device device, co::Mailbox episodes) {
  const std::vector<double> xs{0.5, 2};
  const std::int64_t one = co_await device.call(score, "a", xs);
  check(one == 3, "a call gives its result");

  const Episode episode{"first", 1.5, co::Tensor::zeros(co::DType::u8, {84, 84})};
  co_await device.post("episodes", episode);
  const co::Message message = co_await episodes.recv();
  check(message.as<Episode>().reward == 1.5, "a struct goes through a mailbox");

  const co::Device account = device.ordered("balance");
  for (int i = 0; i < 99; ++i) std::ignore = account.call(deposit, 1);
  const int balance = co_await account.call(deposit, 1);
  check(balance == 100, "ordered calls run one after another");
}

co::Async<> use_pool(co::Context ctx) {
  const std::vector<double> xs{0.5, 2};
  const std::vector<std::string> names{"a", "bb"};
  const std::vector<std::vector<double>> lists{xs, {}};

  const co::Pool pool = ctx.pool("/job:worker", {.retries = 3});
  co::Async<std::int64_t> later = pool.submit({.timeout = 60s}, score, "b", xs);
  const std::vector<std::int64_t> all = co_await pool.map(score, names, lists);
  const auto [index, first] = co_await co::any(std::move(later), pool.submit(score, "c", xs));
  check(all == std::vector<std::int64_t>{3, 2} && index < 2 && first == 3, "a pool maps, and races");
}

co::Async<> use_store(co::Store store) {
  co_await store.set("job/address", "node7:8000", co::KeyLifetime::task);
  const std::string address = co_await store.get("job/address");
  const std::int64_t done = co_await store.add("job/done", 1);
  const bool elected = co_await store.compare_set("leader", std::nullopt, "me");
  const std::vector<std::string> keys = co_await store.list("job");
  check(address == "node7:8000" && done == 1 && elected && keys.size() == 2, "the store keeps what it is given");
}

co::Async<> run() {
  const co::Server head = co_await co::Server::start();
  co::ServerOptions options{.ops = procedures()};
  options.join = head.address();
  const co::Server worker = co_await co::Server::start(options);
  const co::Context ctx = co_await co::Context::follow(head.address());

  co_await use_device(ctx.device("/job:worker/task:0"), worker.mailbox("episodes"));
  co_await use_pool(ctx);
  co_await use_store(ctx.store());

  co_await worker.drain();
  const co::Event event = co_await ctx.next_event();
  check(event.kind == co::Event::draining, "the client hears of a drain");
  co_await ctx.close();
}

}  // namespace

int main() try { co::sync_wait(run()); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
