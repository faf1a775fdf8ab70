// Activities that leave state on a task: steps, resources and variables.

#include <fmt/format.h>

#include "simulation/activities.hpp"
#include "simulation/reference.hpp"
#include "simulation/workload.hpp"

namespace simulation {
namespace {

/// Gives the sum of all that it has been given on this device in this step.
co::Tensor tally(co::Call& call, const co::Tensor& x) {
  const auto sum = call.resource<co::Tensor>("tally", co::Lifetime::step,
                                             [&] { return co::Tensor::zeros(co::DType::u32, x.shape()); });
  *sum = copied(call, added(*sum, x));
  return *sum;
}

co::Async<> linger() { co_await co::sleep(1000h); }

co::Lifetime lifetime_of(const co::Call& call) {
  return call.attr<bool>("for_ever") ? co::Lifetime::server : co::Lifetime::context;
}

co::Async<> run_step(Workload& w) {
  const bool cancels = w.dice.one_in(3);
  const co::Step step = w.context.step();
  const Value x = w.any_value();
  std::vector<Value> results;
  for (std::size_t places = w.dice.between(1, 3); places > 0; --places) {
    const co::Device device = step.device(w.any_device());
    if (std::ranges::any_of(results, [&](const Value& v) { return v.handle.device().name() == device.name(); }))
      continue;
    Lineage lineage = x.lineage | lineage_of(device);
    if (cancels) lineage = w.provoke(lineage, co::Code::cancelled);
    const co::Handle once = device.run("Tally", x.handle);
    results.push_back({device.run("Tally", x.handle, co::after(once)), added(x.expected, x.expected), lineage});
  }
  if (w.dice.one_in(3)) {
    // Nobody receives it.
    const co::Device device = w.any_device();
    const Lineage lineage = lineage_of(device);
    co_await w.judged("a stray send", lineage, step.rendezvous().send(device.name(), "stray", w.any_tensor()));
  }
  if (cancels) {
    const co::Device device = w.any_device();
    Lineage lineage = w.provoke(lineage_of(device), co::Code::cancelled);
    lineage.doomed = true;
    const co::Handle endless = step.device(device).run("Linger");
    if (!w.dice.one_in(4)) co_await co::sleep(w.short_time());
    step.cancel();
    co_await w.judged("an op of a cancelled step", lineage, endless.ready());
  }
  if (w.dice.one_in(2)) co_await w.judged("the end of a step", {}, step.end());
  for (Value& result : results) w.keep(std::move(result));
}

/// Until a drop has succeeded, the task may rightly hold on to the resource.
class Deposit {
 public:
  explicit Deposit(Workload& w)
      : device(w.any_device()),
        name(w.fresh_name()),
        lifetime(w.dice.pick({co::Lifetime::context, co::Lifetime::context, co::Lifetime::server})),
        lineage(lineage_of(device).by_name()),
        w_(w) {
    ++count();
  }

  co::Async<> withdraw() {
    const co::Result<> dropped =
        co_await w_.judged("dropping " + name, lineage, device.drop_resource(name, lifetime).ready());
    if (dropped) --count();
  }

  const co::Device device;
  const std::string name;
  const co::Lifetime lifetime;
  const Lineage lineage;

 private:
  std::size_t& count() { return w_.cluster.deposits[{host_of(device.name()), lifetime}]; }

  Workload& w_;
};

co::Async<> keep_resource(Workload& w) {
  Deposit deposit(w);
  const Value x = w.any_value();
  const co::Attribute name = co::attr("name", deposit.name);
  const co::Attribute for_ever = co::attr("for_ever", deposit.lifetime == co::Lifetime::server);
  const co::Handle stored = deposit.device.run("Store", x.handle, name, for_ever);
  const co::Result<> made = co_await w.judged("Store", x.lineage | deposit.lineage, stored.ready());
  if (!made) co_return;
  const Value loaded{deposit.device.run("Load", name, for_ever), x.expected, deposit.lineage};
  co_await w.verify(loaded);
  co_await deposit.withdraw();
}

/// One op on a variable. A change counts only if its handle says that it was made.
struct Turn {
  enum class Kind : std::uint8_t { assign, add, read } kind;
  Value value;
};

/// Made on any device, so that the changes' inputs arrive out of order. Some fail.
Value slow_operand(Workload& w, std::size_t length) {
  const co::Device device = w.any_device();
  const co::Tensor x = pattern(length, w.dice.roll());
  if (!w.dice.one_in(6)) return {device.run("Blend", x, x), blended(x, x), lineage_of(device)};
  Value failed{device.run("Fail", x), x, w.provoke(lineage_of(device), co::Code::out_of_range)};
  failed.lineage.doomed = true;
  return failed;
}

co::Async<> use_variable(Workload& w) {
  Deposit deposit(w);
  const std::size_t length = w.dice.pick<std::size_t>({1, 5, 1100});
  co::Tensor model = pattern(length, w.dice.roll());
  const co::Variable variable = deposit.device.variable(deposit.name, model, deposit.lifetime);
  const co::Device relay = w.any_device();
  const co::Function bump = w.context.trace("bump", [&](const co::Handle& delta) {
    const co::Handle added = variable.add(relay.run("Identity", delta));
    return std::tuple(added, variable.read());
  });

  std::vector<Turn> turns;
  for (std::size_t left = w.dice.between(1, 4); left > 0; --left) {
    const Value x = slow_operand(w, length);
    const Lineage lineage = x.lineage | deposit.lineage;
    const std::size_t how = w.dice.below(3);
    if (how == 0) {
      const auto outputs = bump.call<2>(x.handle);
      turns.push_back({Turn::Kind::add, {outputs[0], x.expected, lineage | lineage_of(relay)}});
      turns.push_back({Turn::Kind::read, {outputs[1], {}, deposit.lineage}});
      continue;
    }
    const co::Handle change = how == 1 ? variable.assign(x.handle) : variable.add(x.handle);
    turns.push_back({how == 1 ? Turn::Kind::assign : Turn::Kind::add, {change, x.expected, lineage}});
    if (left == 1 || w.dice.one_in(2)) turns.push_back({Turn::Kind::read, {variable.read(), {}, deposit.lineage}});
  }

  // In order: once the owner is lost, which hides whether a change was made, all later reads fail too.
  for (Turn& turn : turns) {
    if (turn.kind == Turn::Kind::read) {
      turn.value.expected = model;
      co_await w.verify(turn.value);
      continue;
    }
    const co::Result<> made =
        co_await w.judged("a change of " + deposit.name, turn.value.lineage, turn.value.handle.ready());
    if (made) model = turn.kind == Turn::Kind::add ? added(model, turn.value.expected) : turn.value.expected;
  }
  co_await deposit.withdraw();
}

}  // namespace

void add_state(Repertoire& repertoire) {
  repertoire.ops.add("Tally", tally).add("Linger", linger);
  repertoire.ops.add("Store", [](co::Call& call, co::Tensor x) {
    call.set_resource(call.attr<std::string>("name"), lifetime_of(call), std::move(x));
  });
  repertoire.ops.add("Load", [](co::Call& call) -> co::Tensor {
    return *call.find_resource<co::Tensor>(call.attr<std::string>("name"), lifetime_of(call));
  });
  repertoire.activities.push_back({"step", 4, run_step});
  repertoire.activities.push_back({"resource", 1, keep_resource});
  repertoire.activities.push_back({"variable", 3, use_variable});
}

}  // namespace simulation
