// The program behind the pages' snippets on groups in kernels, and on peers' events and traces. It checks each result
// that they state.

#include <coterie/coterie.hpp>

#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace co = coterie;

namespace {

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("the page is wrong about ") + what);
}

co::Async<co::Tensor> total(co::Call& call, co::Tensor x) {
  const std::vector<co::DeviceName> members{"/job:worker"};
  co::Group workers = co_await call.group("workers", members);
  co_return co_await workers.all_reduce(std::move(x));
}

co::Async<int> count_workers(co::Context ctx) {
  std::vector<co::Handle> totals;
  for (const co::Device& device : ctx.devices()) totals.push_back(device.run("Total", co::Tensor::scalar(1)));
  co::Tensor count = co_await totals[0].fetch();
  co_return count.item<int>();
}

co::Async<> in_kernels() {
  co::ServerOptions options;
  options.ops.add("Total", total);
  std::vector<co::Server> servers;
  servers.reserve(3);
  for (int index = 0; index < 3; ++index) servers.push_back(co_await co::Server::start(options));
  co::ClusterSpec cluster;
  for (int index = 0; index < 2; ++index) cluster.set("worker", index, servers[index].address());
  const co::Context ctx = co_await co::Context::connect(cluster);
  const int before = co_await count_workers(ctx);
  cluster.set("worker", 2, servers[2].address());
  co_await ctx.update(cluster);
  const int after = co_await count_workers(ctx);
  expect(before == 2 && after == 3, "groups in kernels");
  co_await ctx.close();
}

co::Async<> peer(co::ServerOptions options) {
  const co::Server server = co_await co::Server::start(options);
  const co::Session session = server.session();
  const co::Group all = co_await session.group("all");

  co::Timeline timeline;
  if (session.rank() == 0) co_await session.start_tracing();
  co_await all.barrier();
  co_await all.all_reduce(co::Tensor::scalar(1));
  co_await all.barrier();
  if (session.rank() == 0) timeline = co_await session.collect_trace();
  co_await all.barrier();  // a task that has stopped has no trace to give

  if (session.rank() == 0) {
    expect(std::ranges::count(timeline.events, "all_reduce", &co::Timeline::Event::name) == 2, "a peer's trace");
    co::Event event = co_await session.next_event();  // lost, /job:worker/replica:0/task:1
    expect(event.kind == co::Event::lost && event.task == session.task(1), "a peer's events");
  }
  co_await server.stop();
}

}  // namespace

int main() try {
  co::sync_wait(in_kernels());

  // A launcher would choose the port. This holds a free one, at which task 0 may still listen.
  asio::io_context io;
  asio::ip::tcp::acceptor port(io, asio::ip::tcp::v4());
  port.set_option(asio::socket_base::reuse_address(true));
  port.bind({asio::ip::address_v4::loopback(), 0});
  const std::string meet_at = "127.0.0.1:" + std::to_string(port.local_endpoint().port());
  const auto rank = [&](int index) {
    return peer({.task = co::DeviceName::of_task("worker", index), .meet_at = meet_at, .cluster_size = 2});
  };
  co::sync_wait(co::all(rank(0), rank(1)));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
