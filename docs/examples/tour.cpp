// The program behind docs/tour.md and docs/ops.md. It checks each result that the pages state.

#include <coterie/coterie.hpp>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace co = coterie;
using namespace std::chrono_literals;

namespace {

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("the tour is wrong about ") + what);
}

co::Async<co::Tensor> echo(co::Call& call) {
  co::Message message = co_await call.rendezvous().recv_any("ping");
  co_await call.rendezvous().send(message.from, "pong", message.tensor);
  co_return message.tensor;
}

co::Registry my_ops() {
  co::Registry ops = co::Registry::standard();
  ops.add("Twice", [](co::Tensor x) {
    for (float& value : x.mutable_values<float>()) value *= 2;
    return x;
  });
  ops.add("Keep", [](co::Call& call, co::Tensor rows) { call.set_resource("shard", co::Lifetime::server, rows); });
  ops.add("Kept", [](co::Call& call) { return *call.find_resource<co::Tensor>("shard", co::Lifetime::server); });
  ops.add("Echo", echo);
  return ops;
}

co::Async<> handles(co::Device w0, co::Device w1, co::Tensor m) {
  co::Handle x = w0.put(m);
  co::Handle y = w1.run("MatMul", x, x);  // x goes from task 0 straight to task 1
  auto [best, where] = w1.run<2>("TopK", y, co::attr("k", 1));
  co::Tensor result = co_await co::ops::add(best, best).fetch();
  expect(result == co::Tensor::of<float>({2, 1}, {20, 44}), "handles");
}

co::Async<> errors(co::Device w0, co::Tensor m) {
  co::Handle bad = w0.run("MatMul", m, co::Tensor::zeros(co::DType::f32, {3, 2}));
  co::Result<co::Tensor> outcome = co_await co::attempt(co::within(30s, co::ops::relu(bad).fetch()));
  if (!outcome) std::cout << outcome.error().what() << '\n';
  expect(!outcome && outcome.error().op() == "MatMul", "errors");
}

co::Async<> own_ops(co::Device w0, co::Tensor m) {
  co::Handle stored = w0.run("Keep", w0.run("Twice", m));
  co::Tensor shard = co_await w0.run("Kept", co::after(stored)).fetch();
  expect(shard == co::Tensor::of<float>({2, 2}, {2, 4, 6, 8}), "kernels");
}

co::Async<> functions(co::Context ctx, co::Device w0, co::Device w1, co::Tensor m) {
  co::Variable weights = w1.variable("weights", m);
  co::Function layer =
      ctx.trace("layer", [&](co::Handle x) { return co::ops::relu(w0.run("MatMul", x, weights.read())); });
  co::Handle before = layer(m);
  weights.add(m);
  co::Handle after = layer(m);  // sees the addition; `before` does not
  auto both = co_await co::all(before.fetch(), after.fetch());
  expect(std::get<0>(both) == co::Tensor::of<float>({2, 2}, {7, 10, 15, 22}), "functions");
  expect(std::get<1>(both) == co::Tensor::of<float>({2, 2}, {14, 20, 30, 44}), "variables");
}

co::Async<> steps(co::Context ctx, co::Tensor m) {
  co::Step step = ctx.step();
  step.device("/job:worker/task:0").run("Echo");
  co_await step.rendezvous().send("/job:worker/task:0", "ping", m);
  co::Tensor back = co_await step.rendezvous().recv("/job:worker/task:0", "pong");
  co_await step.end();
  expect(back == m, "steps");
}

co::Async<> mailboxes(co::Server a, co::Device w0, co::Tensor m) {
  co_await w0.post("episodes", m);
  co::Message message = co_await a.mailbox("episodes").recv();
  expect(message.tensor == m, "mailboxes");
}

co::Async<> collectives(co::Context ctx, co::Tensor m) {
  std::vector<co::Handle> squares;
  for (const co::Device& device : ctx.devices()) squares.push_back(device.run("Square", m));
  std::vector<co::Handle> sums = co::ops::all_reduce(squares, co::Reduce::sum);  // sums[i] is where squares[i] is
  const co::Tensor sum = co_await sums.back().fetch();
  expect(sum == co::Tensor::of<float>({2, 2}, {2, 8, 18, 32}), "collectives");
}

co::Async<> files(std::string folder) {
  co::ServerOptions with_files;
  co::add_file_ops(with_files.ops, folder);
  const co::Server server = co_await co::Server::start(with_files);
  const co::Context ctx = co_await co::Context::connect(co::ClusterSpec::parse("worker=" + server.address()));
  const co::Device device = ctx.device("/job:worker");
  const co::Tensor w = co::Tensor::scalar(2.F);
  const co::Tensor b = co::Tensor::scalar(3.F);

  co::Handle saved = device.run("Save", w, b, co::attr("path", "model.safetensors"), co::attr("names", "w,b"));
  co_await saved.ready();  // the file is on the disk
  co::Handle bias = device.run("Load", co::attr("path", "model.safetensors"), co::attr("name", "b"));
  const co::Tensor loaded = co_await bias.fetch();
  expect(loaded == b, "files");
}

co::Async<> losses(co::Context ctx, co::Server b, co::Device w1, co::Tensor m) {
  co_await b.stop();
  co::Event event = co_await ctx.next_event();  // lost, /job:worker/replica:0/task:1

  co::Server fresh = co_await co::Server::start();
  co::ClusterSpec next = ctx.cluster();
  next.set("worker", 1, fresh.address());
  co_await ctx.update(next);
  co::Tensor again = co_await w1.put(m).fetch();  // w1 now means the replacement
  expect(event.kind == co::Event::lost && event.task.task() == 1 && again == m, "updates");
}

co::Async<> tour() {
  co::Server a = co_await co::Server::start({.ops = my_ops()});
  co::Server b = co_await co::Server::start();

  co::ClusterSpec cluster;
  cluster.set("worker", 0, a.address());
  cluster.set("worker", 1, b.address());
  co::Context ctx = co_await co::Context::connect(cluster);
  co::Device w0 = ctx.device("/job:worker/task:0");
  co::Device w1 = ctx.device("/job:worker/task:1");
  co::Tensor m = co::Tensor::of<float>({2, 2}, {1, 2, 3, 4});

  co_await handles(w0, w1, m);
  co_await errors(w0, m);
  co_await own_ops(w0, m);
  co_await functions(ctx, w0, w1, m);
  co_await steps(ctx, m);
  co_await mailboxes(a, w0, m);
  co_await collectives(ctx, m);
  co_await losses(ctx, b, w1, m);
  co_await ctx.sync();
  co_await ctx.close();
}

void blocking() {
  co::Runtime runtime;
  co::Server server = runtime.wait(co::Server::start());
  co::Context ctx = runtime.wait(co::Context::connect(co::ClusterSpec::parse("worker=" + server.address())));
  co::Tensor three = runtime.wait(ctx.device("/job:worker").run("Abs", co::Tensor::scalar(-3)).fetch());
  expect(three.item<int>() == 3, "blocking code");
}

}  // namespace

int main() try {
  co::sync_wait(tour());
  blocking();

  std::string folder = std::filesystem::temp_directory_path() / "coterie-tour-XXXXXX";
  expect(mkdtemp(folder.data()) != nullptr, "a folder for files");
  co::sync_wait(files(folder));
  std::filesystem::remove_all(folder);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
