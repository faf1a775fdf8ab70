// The code of docs/models.md.

#include <coterie/coterie.hpp>

#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace co = coterie;

namespace {

co::Async<> arithmetic(co::Device worker) {
  co::Handle x = worker.put(co::Tensor::adopt({2, 2}, std::vector<float>{1, 2, 3, 4}));  // no copy of the vector
  co::Handle y = co::ops::gelu(co::ops::layer_norm(x * 2 - 1));
  const co::Shape shape = co_await y.shape();  // `dtype` too; no element is sent
  const co::Tensor result = co_await y.fetch();
  std::cout << shape << ' ' << result << ' ' << result.to_vector<float>()[0] << '\n';
  if (shape != result.shape()) throw std::runtime_error("the shapes differ");
}

co::Async<> parameters(co::Context ctx, co::Device worker) {
  const co::Variable table = worker.variable("table", co::ops::fill(worker, {250'000, 64}, 0.0F));
  const co::Tensor ids = co::Tensor::of<int>({3}, {7, 9, 7});
  const co::Handle pulled = table.gather(ids);
  table.scatter_add(ids, 0.1 * (1 - pulled));  // row 7 gets both of its updates

  co_await ctx.save("run/latest");
  table.add(co::Tensor::scalar(1.0F));
  co_await ctx.restore("run/latest");

  const co::Tensor greatest = co_await co::ops::max(table.read()).fetch();
  if (greatest.item<float>() != 0.2F) throw std::runtime_error("the table is not as it was saved");
}

co::Async<> run(std::filesystem::path data_dir) {
  co::ServerOptions options;
  co::add_file_ops(options.ops, data_dir);
  const co::Server server = co_await co::Server::start(std::move(options));
  const co::Context ctx = co_await co::Context::connect(co::ClusterSpec::parse("worker=" + server.address()));
  co_await arithmetic(ctx.devices()[0]);
  co_await parameters(ctx, ctx.devices()[0]);
  co_await ctx.close();
  co_await server.stop();
}

}  // namespace

int main() {
  try {
    const auto data_dir = std::filesystem::temp_directory_path() / ("coterie-models-" + std::to_string(getpid()));
    std::filesystem::create_directory(data_dir);
    co::sync_wait(run(data_dir));
    std::filesystem::remove_all(data_dir);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
