// A program outside Coterie's build: it squares a matrix on one worker, and squares the result on another.

// Asio may come first, given the flags that Coterie exports. Its version 1.22 forgets to include <utility>.
#include <utility>

#include <asio/awaitable.hpp>

#include <coterie/coterie.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace co = coterie;

namespace {

asio::awaitable<co::Tensor> fourth_power(co::Tensor m) {
  co::Server first = co_await co::Server::start();
  co::Server second = co_await co::Server::start();
  co::ClusterSpec cluster;
  cluster.set("worker", 0, first.address());
  cluster.set("worker", 1, second.address());

  co::Context ctx = co_await co::Context::connect(cluster);
  co::Handle square = ctx.device("/job:worker/task:0").run("MatMul", m, m);
  co::Tensor result = co_await ctx.device("/job:worker/task:1").run("MatMul", square, square).fetch();

  co_await ctx.close();
  co_await first.stop();
  co_await second.stop();
  co_return result;
}

}  // namespace

int main() {
  const co::Tensor result = co::sync_wait(fourth_power(co::Tensor::of<float>({2, 2}, {1, 2, 3, 4})));
  fmt::print("Coterie {}: {}\n", co::version(), fmt::join(result.values<float>(), " "));
  return result == co::Tensor::of<float>({2, 2}, {199, 290, 435, 634}) ? 0 : 1;
}
