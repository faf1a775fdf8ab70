// Changing a part of a variable.

#include <cmath>

#include "model/tensors.hpp"

TEST_CASE("a variable's rows are read and changed in their order, and a value once read stays") {
  const Cluster cluster(1);
  const int width = GENERATE(2, 1 << 16);
  const co::Variable table = cluster.worker(0).variable("table", Tensor::zeros(DType::i32, {4, width}));
  const auto first_column = [&](const Handle& rows) {
    return cluster.fetch(co::ops::reshape(co::ops::slice(rows, {0, 0}, {-1, 1}), -1));
  };
  table.scatter_add(ints({1, 3, 1}), number(5));
  const Handle before = table.read();
  const Handle refused = table.scatter_add(ints({0, 4}), number(1));
  table.assign_slice({2, 0}, counting({2, 1}, 7));
  const Handle rows = table.gather(cluster.ctx.local().put(ints({3, 1, 0})));
  table.scatter_add(ints({0}), number(1));
  CHECK(first_column(before) == ints({0, 10, 0, 5}));
  CHECK(first_column(rows) == ints({8, 10, 0}));
  CHECK(first_column(table.read()) == ints({1, 10, 7, 8}));
  check_error(cluster.error_of(refused.ready()), Code::out_of_range, "index 4");
  check_error(cluster.error_of(table.assign_slice({0, 0}, floats({1})).ready()), Code::invalid_argument, "i32 and f32");
  check_error(cluster.error_of(cluster.worker(0).variable("none").gather(ints({0})).ready()), Code::not_found,
              "'none'");
}

TEST_CASE("a push needs no room for a second table, and leaves the caller's tensor alone") {
  const Cluster cluster(1, {}, {.max_memory = 6U << 20U});
  const co::Variable table = cluster.worker(0).variable("table", co::ops::fill(cluster.worker(0), {1 << 18, 4}, 0));
  cluster.wait(cluster.ctx.sync());
  for (int push = 0; push < 3; ++push) {
    table.scatter_add(ints({9}), number(2));
    CHECK(cluster.fetch(table.gather(number(9))).to_vector<int>() == std::vector(4, 2 * (push + 1)));
  }

  const Tensor own = ints({1, 2});
  const co::Variable local = cluster.ctx.local().variable("local", own);
  local.scatter_add(number(0), number(1));
  CHECK(cluster.fetch(local.read()) == ints({2, 2}));
  CHECK(own == ints({1, 2}));
}

TEST_CASE("clients that share a table lose no push, and never read half of one") {
  const Cluster cluster(1, {}, {.threads = 3});
  constexpr int rounds = 40, rows = 600;
  std::vector<co::Context> clients{cluster.ctx, cluster.wait(co::Context::connect(cluster.spec)),
                                   cluster.wait(co::Context::connect(cluster.spec))};
  std::vector<Handle> spreads;
  for (int round = 0; round < rounds; ++round) {
    for (const co::Context& client : clients) {
      const co::Variable table =
          client.device(task(0)).variable("table", Tensor::zeros(DType::i32, {rows, 64}), co::Lifetime::server);
      round % 2 == 0 ? table.scatter_add(counting({rows}), number(1)) : table.add(number(1));
      const Handle seen = table.read();
      spreads.push_back(co::ops::max(seen) - co::ops::min(seen));
    }
  }
  for (const Handle& spread : spreads) CHECK(cluster.fetch(spread) == number(0));
  for (const co::Context& client : clients) cluster.wait(client.sync());
  CHECK(cluster.fetch(co::ops::min(cluster.ctx.variables().at(0).read())) == number(3 * rounds));
}

TEST_CASE("attention with a cache gives what attention to the whole sequence does") {
  namespace ops = co::ops;
  const Cluster cluster(1);
  const co::Device device = cluster.worker(0);
  const Handle q = ops::random_normal(device, {2, 40, 32}, 1, DType::f64);
  const Handle k = ops::random_normal(device, {2, 40, 16}, 2, DType::f64),
               v = ops::random_normal(device, {2, 40, 16}, 3, DType::f64);
  const co::Variable cache = device.variable("cache", ops::fill(device, {2, 2, 40, 16}, std::nan(""), DType::f64));
  const co::Function step =
      cluster.ctx.trace("step", [&](const Handle& a, const Handle& b, const Handle& c, const Handle& at) {
        return ops::attention(a, b, c, cache, at, {.heads = 4});
      });
  const auto attend = [&](int first, int count, int at) {
    const auto part = [&](const Handle& x) { return ops::slice(x, {0, first, 0}, {-1, count, -1}); };
    return step(part(q), part(k), part(v), number(at));
  };
  attend(20, 9, 0);  // another sequence, which the next overwrites
  const Handle pieces = ops::concat({attend(0, 1, 0), attend(1, 30, 1), attend(31, 1, 31), attend(32, 8, 32)}, 1);
  CHECK(cluster.fetch(ops::max(ops::abs(pieces - ops::attention(q, k, v, {.heads = 4})))).item<double>() < 1e-13);
  const Handle one = ops::slice(k, {0, 0, 0}, {-1, 1, -1});
  check_error(cluster.error_of(step(q, one, one, number(0)).ready()), Code::invalid_argument, "would see none");
  CHECK(cluster.fetch(cache.gather(number(1))) == cluster.fetch(v));

  check_error(cluster.error_of(attend(0, 2, 39).ready()), Code::out_of_range, "from position 39", "cache for 40");
  check_error(cluster.error_of(attend(0, 1, -1).ready()), Code::out_of_range, "position -1");
  check_error(cluster.error_of(step(q, q, q, number(0)).ready()), Code::invalid_argument, "cache of shape [2,2,40,16]");
  check_error(cluster.error_of(step(q, k, v, ints({0, 0})).ready()), Code::invalid_argument, "one integer");
}
