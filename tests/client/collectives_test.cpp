// A client's collectives.

#include <coterie/client/collectives.hpp>
#include <coterie/client/ops.hpp>

#include <algorithm>
#include <functional>
#include <iterator>
#include <map>

#include "support/cluster.hpp"
#include "support/gate.hpp"

namespace {

using co::Code;
using co::Handle;
using co::Reduce;
using co::Tensor;
using Handles = std::vector<Handle>;
using Tensors = std::vector<Tensor>;

Tensor ints(co::Shape shape, const std::vector<int>& values) { return Tensor::of<int>(std::move(shape), values); }

/// Tensor `i` on worker `i`, going round the workers again if there are more tensors.
Handles put_round(const Cluster& c, const Tensors& tensors) {
  Handles handles;
  for (const Tensor& tensor : tensors) {
    handles.push_back(c.worker(static_cast<int>(handles.size() % c.servers.size())).put(tensor));
  }
  return handles;
}

std::vector<co::Device> devices_of(const Handles& handles) {
  std::vector<co::Device> devices;
  for (const Handle& handle : handles) devices.push_back(handle.device());
  return devices;
}

Tensors fetch_each(const Cluster& c, const Handles& handles) {
  Tensors tensors;
  for (const Handle& handle : handles) tensors.push_back(c.fetch(handle));
  return tensors;
}

struct Collective {
  std::string name;
  std::function<Handles(const Handles&, const co::Step&)> run;
  /// Whether it compares its members' dtypes and shapes.
  bool compares = true;
};

std::vector<Collective> every_collective() {
  using co::Step;
  return {
      {"all_reduce", [](const Handles& x, const Step& in) { return co::ops::all_reduce(x, Reduce::sum, in); }},
      {"reduce_scatter", [](const Handles& x, const Step& in) { return co::ops::reduce_scatter(x, Reduce::sum, in); }},
      {"all_gather", co::ops::all_gather},
      {"all_to_all", co::ops::all_to_all},
      {"broadcast", [](const Handles& x, const Step& in) { return co::ops::broadcast(x[1], devices_of(x), in); },
       false},
      {"barrier", co::ops::barrier, false}};
}

/// It keeps every byte inverted, so that reading it from the host gives wrong values.
class InvertedMemory final : public co::DeviceMemory {
 public:
  void* allocate(std::size_t size) override { return new std::byte[size]; }
  void deallocate(void* address, std::size_t /*size*/) noexcept override { delete[] static_cast<std::byte*>(address); }
  void copy_to_device(std::span<const std::byte> from, void* to) override {
    std::ranges::transform(from, static_cast<std::byte*>(to), std::bit_not());
  }
  void copy_to_host(const void* from, std::span<std::byte> to) override {
    std::ranges::transform(std::span(static_cast<const std::byte*>(from), to.size()), to.begin(), std::bit_not());
  }
};

/// Checks every collective against sums and copies made here, on `size` members that each hold `shape`. They are on
/// `devices`, if there are any.
void check_collectives(const Cluster& c, std::size_t size, const co::Shape& shape,
                       const std::vector<co::Device>& devices = {}) {
  CAPTURE(size, to_string(shape));
  const std::size_t rows = shape.rank() == 0 ? 1 : static_cast<std::size_t>(shape[0]);
  const std::size_t row_length = rows == 0 ? 0 : shape.elements() / rows;
  const auto of_rows = [&](std::size_t count, const std::vector<int>& values) {
    co::Shape cut{count};
    for (std::size_t axis = 1; axis < shape.rank(); ++axis) cut.push_back(shape[axis]);
    return ints(cut, values);
  };

  Tensors inputs;
  std::vector<int> sum(shape.elements());
  std::vector<int> all;
  for (std::size_t rank = 0; rank < size; ++rank) {
    inputs.push_back(ramp(4 * sum.size(), static_cast<int>(1'000'000 * (rank + 1))).reshaped(shape));
    const std::span<const int> values = inputs.back().values<int>();
    std::ranges::transform(sum, values, sum.begin(), std::plus());
    all.insert(all.end(), values.begin(), values.end());
  }
  Tensors scattered;
  Tensors exchanged;
  for (std::size_t rank = 0, top = 0; rank < size; ++rank) {
    const std::size_t count = (rows + size - 1 - rank) / size;
    const auto own = [&](std::span<const int> whole) { return whole.subspan(top * row_length, count * row_length); };
    scattered.push_back(of_rows(count, {own(sum).begin(), own(sum).end()}));
    std::vector<int> dealt;
    for (const Tensor& input : inputs) std::ranges::copy(own(input.values<int>()), std::back_inserter(dealt));
    exchanged.push_back(of_rows(size * count, dealt));
    top += count;
  }

  Handles members = put_round(c, inputs);
  for (std::size_t rank = 0; rank < devices.size(); ++rank) members[rank] = members[rank].to(devices[rank]);
  const auto gives = [&](const Handles& results, const Tensors& expected) {
    return devices_of(results) == devices_of(members) && fetch_each(c, results) == expected;
  };
  CHECK(gives(co::ops::all_reduce(members), Tensors(size, ints(shape, sum))));
  CHECK(gives(co::ops::reduce_scatter(members), scattered));
  CHECK(gives(co::ops::all_gather(members), Tensors(size, of_rows(size * rows, all))));
  CHECK(gives(co::ops::all_to_all(members), exchanged));
  CHECK(gives(co::ops::broadcast(members.back(), devices_of(members)), Tensors(size, inputs.back())));
  CHECK(gives(members, inputs));
}

}  // namespace

TEST_CASE("a client's collectives deal rows by rank, at every size and shape", "[collective]") {
  const Cluster c(3, {.placement = co::Placement::strict}, {.ops = co::Registry()});
  // Five members are two on each of two devices.
  for (const std::size_t size : {1, 2, 3, 5}) {
    for (const co::Shape& shape : {co::Shape{}, {0}, {2}, {7}, {4, 3}, {1, 9}, {0, 3}, {4, 0}, {5, 2, 3}}) {
      check_collectives(c, size, shape);
    }
  }
  check_collectives(c, 3, {7, 60'001});
  for (const std::size_t server : {0, 1, 2}) {
    c.await_stats(server, [](const co::Stats& stats) { return holds_nothing(stats) && stats.allocated_bytes == 0; });
  }
}

TEST_CASE("a client's collectives work in Mode::sync, and over several devices of a task", "[collective]") {
  const Cluster c(2, {.mode = co::Mode::sync}, {.cpu_devices = 2});
  check_collectives(c, 3, {4, 3});
  std::vector<co::Device> devices = c.ctx.devices();
  devices.push_back(c.ctx.local());
  const Handles copies = co::ops::broadcast(c.worker(1).put(ints({3}, {1, 2, 3})), devices);
  CHECK(devices_of(copies) == devices);
  CHECK(fetch_each(c, co::ops::all_reduce(copies)) == Tensors(5, ints({3}, {5, 10, 15})));
  CHECK(c.fetch(co::ops::broadcast(copies[0], {devices[3]})[0]) == ints({3}, {1, 2, 3}));
}

TEST_CASE("members may be on devices of the user's own, where their results then are") {
  co::Registry ops;
  ops.add("IsOnDevice", [](const Tensor& x) { return Tensor::scalar(x.on_device()); });
  co::ServerOptions options;
  options.devices.push_back({.type = "TOY", .memory = std::make_shared<InvertedMemory>(), .ops = ops});
  const Cluster c(2, {.placement = co::Placement::strict}, options);
  const co::Device first = c.ctx.device(task(0) + "/device:TOY:0");
  const co::Device second = c.ctx.device(task(1) + "/device:TOY:0");
  for (const co::Shape& shape : {co::Shape{}, {0}, {4, 3}}) {
    check_collectives(c, 1, shape, {first});
    check_collectives(c, 3, shape, {first, c.worker(0), second});
  }
  for (const Handles& members : {Handles(2, first.put(ramp(16))), {first.put(ramp(16)), second.put(ramp(16))}}) {
    for (const Collective& collective : every_collective()) {
      if (collective.name == "barrier") continue;
      for (const Handle& result : collective.run(members, {})) {
        CHECK(c.fetch(result.device().run("IsOnDevice", result)).item<bool>());
      }
    }
  }
  const Handle alone = co::ops::all_reduce({first.put(ramp(16))})[0];
  CHECK(c.fetch(first.run("IsOnDevice", alone)).item<bool>());
}

TEST_CASE("a client's reductions go in the order of the ranks", "[rank_order]") {
  const Cluster c(3);
  const Handles members = put_round(c, {ints({2}, {-7, 2}), ints({2}, {1, 9}), ints({2}, {2, 3})});
  const auto last_of = [&](const Handles& results) { return c.fetch(results.back()); };
  CHECK(last_of(co::ops::all_reduce(members, Reduce::product)) == ints({2}, {-14, 54}));
  CHECK(last_of(co::ops::all_reduce(members, Reduce::min)) == ints({2}, {-7, 2}));
  CHECK(last_of(co::ops::all_reduce(members, Reduce::mean)) == ints({2}, {-1, 4}));
  CHECK(c.fetch(co::ops::reduce_scatter(members, Reduce::max)[1]) == ints({1}, {9}));

  const auto filled = [](float value) { return Tensor::of<float>({3}, {value, value, value}); };
  const Handles reals = put_round(c, {filled(1e8F), filled(-1e8F), filled(1)});
  CHECK(fetch_each(c, co::ops::all_reduce(reals)) == Tensors(3, filled(1)));
  CHECK(fetch_each(c, co::ops::all_reduce({reals[2], reals[1], reals[0]})) == Tensors(3, filled(0)));

  const Handles truths = put_round(c, {Tensor::scalar(true), Tensor::scalar(false)});
  CHECK(last_of(co::ops::all_gather(truths)) == Tensor::of<bool>({2}, {true, false}));
  check_error(c.error_of(co::ops::all_reduce(truths)[1].ready()), Code::invalid_argument, "all_reduce", "boolean");
  check_error(c.error_of(co::ops::reduce_scatter({truths[0]})[0].ready()), Code::invalid_argument, "boolean");
}

TEST_CASE("a collective's data goes between the workers, and no more of it than must") {
  const Cluster c(4);
  constexpr std::size_t bytes = 1U << 20U;
  const Handles members = put_round(c, Tensors(4, ramp(bytes)));
  // In quarters of a tensor: the most that any member sends.
  const std::map<std::string, std::size_t> quarters{{"all_reduce", 6}, {"reduce_scatter", 3}, {"all_gather", 12},
                                                    {"all_to_all", 3}, {"broadcast", 4},      {"barrier", 0}};
  for (const Collective& collective : every_collective()) {
    INFO(collective.name);
    c.wait(c.ctx.sync());
    const co::Stats client = c.wait(c.ctx.stats(client_task()));
    const std::array before{c.stats(0), c.stats(1), c.stats(2), c.stats(3)};
    for (const Handle& result : collective.run(members, {})) c.wait(result.ready());
    const co::Stats client_after = c.wait(c.ctx.stats(client_task()));
    CHECK(client_after.received_bytes == client.received_bytes);
    CHECK(client_after.sent_bytes == client.sent_bytes);
    std::uint64_t most = 0;
    for (std::size_t i = 0; i < before.size(); ++i) most = std::max(most, c.stats(i).sent_bytes - before[i].sent_bytes);
    CHECK(most >= quarters.at(collective.name) * bytes / 4);
    CHECK(most < (quarters.at(collective.name) * bytes / 4) + 1024);
  }
}

TEST_CASE("a member's shares are not copies, and its results are its own") {
  const Gate gate;
  const Cluster c(1, {}, {.ops = gate.added_to(), .threads = 2});
  constexpr std::size_t bytes = 1U << 20U;
  const Handle x = c.worker(0).put(ramp(bytes));
  const Handles waiting = co::ops::all_to_all({x, c.worker(0).run("Hold", x)});
  // Its two shares of `x` count among the task's tensors, but take no memory.
  c.await_stats(0, [](const co::Stats& stats) { return stats.bytes >= 2 * bytes; });
  CHECK(c.stats(0).allocated_bytes <= bytes);
  gate.open();

  // Each `Neg` is its input's last user, and so may work in place.
  for (const Handles& members : {Handles{x}, Handles{x, x}}) {
    for (const Collective& collective : every_collective()) {
      if (!collective.compares) continue;
      const Handle negated = co::ops::neg(collective.run(members, {})[0]);
      c.wait(negated.ready());
    }
  }
  CHECK(c.fetch(x) == ramp(bytes));
}

TEST_CASE("a member that differs is named in one error, which every result has", "[mismatch]") {
  const Cluster c(3);
  const std::size_t odd = GENERATE(0, 1, 2);
  const std::string device = c.worker(static_cast<int>(odd)).name().str();
  const std::vector<std::pair<Tensor, std::string>> oddities{
      {Tensor::zeros(co::DType::f32, {6}), "differs in dtype: it has f32, but 2 of the 3 members have i32"},
      {ramp(28), "differs in shape: it has [7], but 2 of the 3 members have [6]"},
      {ramp(24).reshaped({6, 1}), "differs in shape: it has [6,1]"}};
  for (const Collective& collective : every_collective()) {
    if (!collective.compares) continue;
    for (const auto& [tensor, complaint] : oddities) {
      Tensors inputs(3, ramp(24));
      inputs[odd] = tensor;
      const Handles results = collective.run(put_round(c, inputs), {});
      const co::Error error = c.error_of(c.ctx.sync());
      check_error(error, Code::invalid_argument, "rank " + std::to_string(odd), device, complaint);
      CHECK(error.op() == collective.name);
      CHECK(error.task() == task(static_cast<int>(odd)));
      c.wait(c.ctx.sync());
      for (const Handle& result : results) CHECK(std::string(c.error_of(result.ready()).what()) == error.what());
    }
  }
  check_collectives(c, 3, {6});

  const Handles pair = co::ops::all_gather(put_round(c, {number(1), ints({1}, {1})}));
  check_error(c.error_of(pair[0].ready()), Code::invalid_argument, "shape", c.worker(0).name().str(),
              c.worker(1).name().str());
}

TEST_CASE("a failed input fails every result of a collective with its cause") {
  const Cluster c(3);
  for (const Collective& collective : every_collective()) {
    INFO(collective.name);
    Handles members = put_round(c, Tensors(3, ramp(8)));
    members[1] = co::ops::reshape(members[1], {5});
    for (const Handle& result : collective.run(members, {})) {
      check_error(c.error_of(result.ready()), Code::invalid_argument, "Reshape", task(1));
    }
    c.wait(c.ctx.sync());

    if (collective.name == "barrier") continue;
    members[1] = c.worker(1).variable("v", number(0)).assign(number(1));
    const Handles results = collective.run(members, {});
    check_error(c.error_of(c.ctx.sync()), Code::invalid_argument, "no output", task(1));
    c.wait(c.ctx.sync());
    for (const Handle& result : results) check_error(c.error_of(result.ready()), Code::invalid_argument, "no output");
  }
}

TEST_CASE("a lost member fails every result of a collective", "[loss]") {
  const Gate gate;
  const Cluster c(3, {}, {.ops = gate.added_to(), .threads = 2});
  const int lost = GENERATE(0, 2);
  Handles members = put_round(c, Tensors(3, ramp(8)));
  members[1] = c.worker(1).run("Hold", members[1]);
  members[lost] = c.worker(lost).run("Identity", members[1]);
  Handles results;
  const auto issue_all = [&] {
    for (const Collective& collective : every_collective()) {
      std::ranges::copy(collective.run(members, {}), std::back_inserter(results));
    }
  };
  issue_all();
  c.wait(c.servers[lost].stop());
  eventually([&] { return !c.worker(lost).alive(); });
  issue_all();
  gate.open();
  for (const Handle& result : results) check_error(c.error_of(result.ready()), Code::unavailable, task(lost));

  const Handles survivors = {members[1], members[2 - lost]};
  CHECK(fetch_each(c, co::ops::all_reduce(survivors)) == Tensors(2, ints({2}, {0, 2})));
}

TEST_CASE("a barrier holds every member until the last is ready") {
  const Gate gate;
  const Cluster c(3, {.placement = co::Placement::strict}, {.ops = gate.added_to(), .threads = 2});
  const Handles members{c.worker(0).put(ramp(8)), c.worker(1).variable("v", number(0)).assign(number(1)),
                        c.worker(2).run("Hold", number(1))};
  const Handles passed = co::ops::barrier(members);
  CHECK(devices_of(passed) == devices_of(members));
  std::vector<Pending<>> waits;
  for (const Handle& handle : passed) waits.push_back(c.start(handle.ready()));
  eventually([&] { return gate.entered() == 1; });
  for (const int worker : {0, 1, 2}) c.fetch(c.worker(worker).run("Neg", number(1)));
  for (const Pending<>& wait : waits) CHECK_FALSE(wait.done());
  gate.open();
  for (Pending<>& wait : waits) wait.get();
}

TEST_CASE("a barrier may have more members than other collectives") {
  const Gate gate;
  const Cluster c(2, {.limits = {.pending_bytes = 1U << 28U}}, {.ops = gate.added_to(), .threads = 2});
  Handles members;
  for (int rank = 0; rank < 1100; ++rank) members.push_back(c.worker(rank % 2).put(number(rank)));
  check_error(error_of([&] { co::ops::all_reduce(members); }), co::Code::resource_exhausted, "pending_bytes");

  members.push_back(c.worker(1).run("Hold", number(1)));
  const Handles passed = co::ops::barrier(members);
  CHECK(devices_of(passed) == devices_of(members));
  std::vector<Pending<>> waits;
  for (const int rank : {0, 1, 33, 1023, 1099}) waits.push_back(c.start(passed.at(rank).ready()));
  eventually([&] { return gate.entered() == 1; });
  for (const int worker : {0, 1}) c.fetch(c.worker(worker).run("Neg", number(1)));
  for (const Pending<>& wait : waits) CHECK_FALSE(wait.done());
  gate.open();
  for (Pending<>& wait : waits) wait.get();
  c.wait(c.ctx.sync());
}

TEST_CASE("collectives can be traced, and follow their arguments", "[function]") {
  const Cluster c(3, {.placement = co::Placement::strict});
  const Handles members = put_round(c, {ramp(20, 1), ramp(20, 10), ramp(20, 100)});
  const Handles uneven = put_round(c, {ramp(8), ramp(20), ramp(20)});
  for (const Collective& collective : every_collective()) {
    INFO(collective.name);
    const co::Function traced = c.ctx.trace(collective.name, [&](const Handle& x, const Handle& y, const Handle& z) {
      return collective.run({x, co::ops::neg(y), z}, {});
    });
    for (const Handles& order : {members, {members[2], members[0], members[1]}, {members[0], members[0], members[2]}}) {
      const Handles results = traced.call_all(order);
      CHECK(devices_of(results) == devices_of(order));
      for (const Handle& result : results) c.wait(result.ready());
      if (collective.name == "barrier") continue;
      CHECK(fetch_each(c, results) == fetch_each(c, collective.run({order[0], co::ops::neg(order[1]), order[2]}, {})));
    }
    if (!collective.compares) continue;
    for (const Handle& result : traced.call_all(uneven)) {
      check_error(c.error_of(result.ready()), Code::invalid_argument, "rank 0", c.worker(0).name().str(), "shape");
    }
  }
}

TEST_CASE("a collective in a step is waited for, and cancelled, with it", "[cancel]") {
  const Gate gate;
  const Cluster c(3, {}, {.ops = gate.added_to(), .threads = 2});
  Handles members = put_round(c, Tensors(3, ramp(8)));
  const co::Step ended = c.ctx.step();
  const Handles sums = co::ops::all_reduce(members, Reduce::sum, ended);
  c.wait(ended.end());
  CHECK(fetch_each(c, sums) == Tensors(3, ints({2}, {0, 3})));

  members[1] = c.worker(1).run("Hold", members[1]);
  const Handles outside = co::ops::all_reduce(members);
  for (const Collective& collective : every_collective()) {
    INFO(collective.name);
    check_error(error_of([&] { collective.run(members, ended); }), Code::aborted, "has ended");
    const co::Step step = c.ctx.step();
    const Handles results = collective.run(members, step);
    step.cancel();
    for (const Handle& result : results) check_error(c.error_of(result.ready()), Code::cancelled);
    c.wait(step.end());
  }
  gate.open();
  CHECK(fetch_each(c, outside) == Tensors(3, ints({2}, {0, 3})));
}

TEST_CASE("a wrong call of a collective throws, and issues nothing") {
  const Cluster c(1);
  const co::Context other = c.wait(co::Context::connect(c.spec));
  const Handle x = c.worker(0).put(number(1));
  const Handle foreign = other.device(task(0)).put(number(1));
  const co::Step foreign_step = other.step();
  c.wait(c.ctx.sync());
  c.wait(other.sync());
  const std::uint64_t batches = c.stats(0).batches;
  const auto check_refused = [](const auto& call, std::string_view why) {
    check_error(error_of(call), Code::invalid_argument, why);
  };
  check_refused([] { co::ops::all_reduce({}); }, "all_reduce: there are no members");
  check_refused([&] { co::ops::all_gather({x, Handle()}); }, "rank 1 is empty");
  check_refused([&] { co::ops::all_to_all({x, x, foreign}); }, "ranks 0 and 2 belong to different contexts");
  check_refused([&] { co::ops::barrier({x}, foreign_step); }, "another context");
  check_refused([&] { co::ops::barrier(Handles(65'535, x)); }, "fewer than 65535 members");
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  check_refused([&] { co::ops::reduce_scatter({x}, Reduce{9}); }, "9 is no Reduce");
  check_refused([&] { co::ops::broadcast(x, {}); }, "no members");
  check_refused([&] { co::ops::broadcast({}, {x.device()}); }, "the root is an empty handle");
  check_refused([&] { co::ops::broadcast(x, {x.device(), co::Device()}); }, "rank 1 is empty");
  check_refused([&] { co::ops::broadcast(x, {foreign.device()}); }, "different contexts");
  CHECK(c.fetch(x) == number(1));
  CHECK(c.stats(0).batches == batches + 1);
}
