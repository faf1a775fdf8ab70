// A user's program, built against an installed Coterie. Asio comes first: that works only with the exported macros.
#include <utility>

#include <asio/awaitable.hpp>

#include <coterie/coterie.hpp>

namespace co = coterie;

namespace {

asio::awaitable<co::Tensor> square_on_a_worker(co::Tensor m) {
  co::Server server = co_await co::Server::start();
  co::ClusterSpec cluster;
  cluster.set("worker", 0, server.address());
  co::Context ctx = co_await co::Context::connect(cluster);
  co::Tensor square = co_await ctx.device("/job:worker/task:0").run("MatMul", m, m).fetch();
  co_await ctx.close();
  co_await server.stop();
  co_return square;
}

}  // namespace

int main() {
  const co::Tensor square = co::sync_wait(square_on_a_worker(co::Tensor::of<float>({2, 2}, {1, 2, 3, 4})));
  return square == co::Tensor::of<float>({2, 2}, {7, 10, 15, 22}) ? 0 : 1;
}
