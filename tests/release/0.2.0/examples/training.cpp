// Data-parallel training of a network with one hidden layer, on Fashion-MNIST:
//
//   coterie launch -n 3 --restarts 1 -- training --kill 1
//
// Rank 1 is killed half-way. The others carry on without it, and its replacement joins them and gets the weights.

#include <fmt/format.h>
#include <asio/post.hpp>
#include <coterie/coterie.hpp>

#include <algorithm>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "nearest_neighbour/data.hpp"

namespace co = coterie;
namespace ops = co::ops;

namespace {

constexpr std::int64_t hidden_units = 64, classes = 10, batch = 64;

struct Settings {
  std::int64_t steps = 3000;
  std::int64_t kill = -1;     // the rank that kills itself half-way
  std::int64_t generate = 0;  // that many generated rows, in place of the data set
};

/// All that a new member needs from the others.
struct Model {
  co::Tensor first, second;  // the layers' weights
  std::int64_t step = 0;
};

co::Handle times(const co::Handle& x, float factor) { return ops::mul(x, co::Tensor::scalar(factor)); }

co::Handle as_input(const co::Handle& pixels) {
  return ops::sub(times(ops::cast(pixels, co::DType::f32), 1.F / 255), co::Tensor::scalar(0.3F));
}

co::Handle draw_rows(const co::Device& cpu, std::int64_t rows, std::uint64_t seed) {
  const co::Handle fractions = ops::random_uniform(cpu, {batch}, seed, co::DType::f64);
  return ops::cast(ops::mul(fractions, co::Tensor::scalar(static_cast<double>(rows))), co::DType::i64);
}

/// One step of gradient descent: each member takes a batch of its own, and all subtract the mean of their gradients.
co::Async<Model> descend(co::Group group, Model model, co::Handle images, co::Handle labels, float rate) {
  const co::Handle x = as_input(images);
  const co::Handle hidden = ops::relu(ops::matmul(x, model.first));
  const co::Handle guess = ops::softmax(ops::matmul(hidden, model.second));

  const co::Handle miss = times(ops::sub(guess, ops::one_hot(labels, classes)), rate / batch);
  const co::Tensor zero = co::Tensor::scalar(0.F);
  const co::Handle hidden_miss =
      ops::select(ops::greater(hidden, zero), ops::matmul(miss, model.second, {.transpose_b = true}), zero);
  co::Tensor first = co_await ops::matmul(x, hidden_miss, {.transpose_a = true}).fetch();
  co::Tensor second = co_await ops::matmul(hidden, miss, {.transpose_a = true}).fetch();

  // A collective starts when it is called, so the two overlap.
  const auto means = co_await co::all(group.all_reduce(std::move(first), co::Reduce::mean),
                                      group.all_reduce(std::move(second), co::Reduce::mean));
  model.first = co_await x.device().run("Sub", model.first, std::get<0>(means)).fetch();
  model.second = co_await x.device().run("Sub", model.second, std::get<1>(means)).fetch();
  ++model.step;
  co_return model;
}

/// The model of the member that is furthest. A joiner has none, and after a loss the survivors may be a step apart.
co::Async<Model> agree(co::Group group, Model model) {
  const co::Tensor gathered = co_await group.all_gather(co::Tensor::scalar(model.step));
  const auto steps = gathered.values<std::int64_t>();
  const auto root = static_cast<int>(std::ranges::max_element(steps) - steps.begin());
  model.first = co_await group.broadcast(model.first, root);
  model.second = co_await group.broadcast(model.second, root);
  model.step = steps[root];
  co_return model;
}

co::Async<Model> train(co::Session session, co::Device cpu, Data data, Settings settings) {
  const co::Handle images = cpu.put(data.train);
  const co::Handle labels = cpu.put(data.train_labels);
  const co::Shape first_shape{data.train.shape()[1], hidden_units};
  const co::Shape second_shape{hidden_units, classes};
  Model model;
  model.first = co_await times(ops::random_normal(cpu, first_shape, 1), 0.05F).fetch();
  model.second = co_await times(ops::random_normal(cpu, second_shape, 2), 0.1F).fetch();

  co::Group group = co_await session.group("trainers");  // a replacement waits here until it is taken in
  const bool doomed = session.rank() == settings.kill && group.generation() == 0;
  for (;;) {
    try {
      model = co_await agree(group, model);
      fmt::print("step {}: {} ranks have the same weights\n", model.step, group.size());
      while (model.step < settings.steps && !group.joiners_waiting()) {
        if (doomed && model.step == settings.steps / 2) std::raise(SIGKILL);
        const float rate = 0.5F * static_cast<float>(settings.steps - model.step) / static_cast<float>(settings.steps);
        const co::Handle rows = draw_rows(cpu, data.train.shape()[0], (model.step * session.size()) + session.rank());
        model = co_await descend(group, model, ops::gather(images, rows), ops::gather(labels, rows), rate);
      }
      if (model.step == settings.steps && group.size() == session.size()) co_return model;
    } catch (const co::Error& error) {
      if (error.code() != co::Code::unavailable) throw;
      fmt::print("step {}: {}\n", model.step, error.what());
    }
    // Any number can train. A replacement that is late is waited for only at the end.
    const co::RegroupOptions options{.min_size = model.step < settings.steps ? 1 : session.size()};
    group = co_await session.regroup("trainers", options);
  }
}

co::Async<> run(co::ServerOptions place, Data data, Settings settings) {
  const co::Server server = co_await co::Server::start(std::move(place));
  // A context with no workers, for its own device. With one rank to a core, kernels may as well run on this thread.
  co::ContextOptions options;
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  options.compute = [executor](co::Job job) { asio::post(executor, job); };
  co::Context context = co_await co::Context::connect(co::ClusterSpec(), std::move(options));
  const Model model = co_await train(server.session(), context.local(), data, settings);

  const co::Handle hidden = ops::relu(ops::matmul(as_input(context.local().put(data.test)), model.first));
  const co::Tensor predictions = co_await ops::arg_max(ops::matmul(hidden, model.second), 1).fetch();
  const co::Tensor norm = co_await ops::sum(ops::abs(context.local().put(model.first))).fetch();
  fmt::print("the first layer's weights have norm {}\n", norm.item<float>());
  report(predictions.values<std::int64_t>(), data, {});
  co_await context.close();
  co_await server.stop();
}

Settings parse_settings(int argc, char** argv) {
  Settings settings;
  const std::map<std::string_view, std::int64_t*> flags{
      {"--steps", &settings.steps}, {"--kill", &settings.kill}, {"--generate", &settings.generate}};
  for (int i = 1; i < argc; i += 2) {
    const std::string_view text = i + 1 < argc ? argv[i + 1] : "";
    int value = -1;
    if (!flags.contains(argv[i]) || std::from_chars(text.begin(), text.end(), value).ptr != text.end() || value < 0) {
      throw std::invalid_argument("usage: training [--steps N] [--kill RANK] [--generate ROWS]");
    }
    *flags.at(argv[i]) = value;
  }
  return settings;
}

}  // namespace

int main(int argc, char** argv) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // a launcher reads it through a pipe
  const Settings settings = parse_settings(argc, argv);
  const co::ServerOptions place = co::ServerOptions::from_environment();
  Options source;
  source.generate = settings.generate;
  co::sync_wait(run(place, load_data(source), settings));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "training: %s\n", error.what());
  return 1;
}
