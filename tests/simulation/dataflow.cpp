// Activities on handles: puts, ops, copies, and the ways to wait for them.

#include <functional>
#include <tuple>

#include <fmt/format.h>

#include "simulation/activities.hpp"
#include "simulation/reference.hpp"
#include "simulation/workload.hpp"

namespace simulation {
namespace {

co::Async<> put_one(Workload& w) {
  const co::Device device = w.any_device();
  co::Tensor tensor = w.any_tensor();
  Value value = w.put(device, tensor);
  value.expected = negated(negated(tensor));
  for (std::uint32_t& word : tensor.mutable_values<std::uint32_t>().first(tensor.size() != 0 ? 1 : 0)) ++word;
  w.keep(std::move(value));
  co_return;
}

/// A second operand for `first`: a kept value of its length, or else none.
const Value* partner_of(Workload& w, const Value& first) {
  if (w.values.empty()) return nullptr;
  const Value& other = w.values[w.dice.below(w.values.size())];
  return other.expected.size() == first.expected.size() ? &other : nullptr;
}

Value apply_op(Workload& w, const Value& x) {
  const co::Device device = w.dice.one_in(3) ? x.handle.device() : w.any_device();
  const Lineage lineage = x.lineage | lineage_of(device);
  // The client's device splits a large standard op by the machine's cores, which a seed cannot fix.
  const bool standard = !w.dice.one_in(3) && (x.expected.size() < 10'000 || host_of(device.name()) != client_host);
  const std::string op = standard ? "Add" : "Blend";
  const auto reference = standard ? added : blended;
  w.cluster.world.note(fmt::format("  {} on {} of {}", op, device.name().str(), x.handle.device().name().str()));
  if (const Value* y = partner_of(w, x)) {
    return {device.run(op, x.handle, y->handle), reference(x.expected, y->expected), lineage | y->lineage};
  }
  const co::Tensor y = pattern(x.expected.size(), w.dice.roll());
  return {device.run(op, x.handle, y), reference(x.expected, y), lineage};
}

co::Async<> run_chain(Workload& w) {
  Value value = w.any_value();
  for (std::size_t left = 1 + w.dice.any_scale(6); left > 0; --left) {
    value = apply_op(w, value);
    if (w.dice.one_in(2)) w.keep(value);
  }
  if (w.dice.one_in(2)) co_await w.verify(std::move(value));
}

co::Async<> run_two_outputs(Workload& w) {
  const Value x = w.any_value();
  const Value earlier = w.any_value();
  const co::Device device = w.any_device();
  const Lineage lineage = x.lineage | earlier.lineage | lineage_of(device);
  const auto outputs = device.run<2>("Fork", x.handle, co::after(earlier.handle));
  w.keep({outputs[0], x.expected, lineage});
  if (w.dice.one_in(2)) w.keep({outputs[1], negated(x.expected), lineage});
  co_return;
}

co::Async<> run_failing(Workload& w) {
  const Value x = w.any_value();
  const co::Device device = w.any_device();
  const bool own = w.dice.one_in(2);
  Lineage lineage =
      w.provoke(x.lineage | lineage_of(device), own ? co::Code::out_of_range : co::Code::invalid_argument);
  lineage.doomed = true;
  const co::Handle handle =
      own ? device.run("Fail", x.handle) : device.run("Reshape", x.handle, co::attr("shape", {7919}));
  if (w.dice.one_in(2)) w.keep({handle, x.expected, lineage});
  co_return;
}

co::Async<> copy_over(Workload& w) {
  const Value x = w.any_value();
  const co::Device device = w.any_device();
  w.cluster.world.note(fmt::format("  from {} to {}", x.handle.device().name().str(), device.name().str()));
  w.keep({x.handle.to(device), x.expected, x.lineage | lineage_of(device)});
  co_return;
}

co::Async<> fetch_one(Workload& w) { co_await w.verify(w.any_value()); }

co::Async<> await_ready(Workload& w) {
  const Value x = w.any_value();
  co_await w.judged("ready", x.lineage, x.handle.ready());
}

co::Async<> fetch_by_deadline(Workload& w) {
  const Value x = w.any_value();
  const Time limit = w.short_time();
  const co::Result<co::Tensor> got = co_await w.judged(
      "fetch with a deadline", x.lineage.allowing(co::Code::deadline_exceeded), co::within(limit, x.handle.fetch()));
  if (got) w.compare(*got, x.expected);
}

co::Async<> verify_only(Workload& w, Value value) { co_await w.verify(std::move(value)); }

co::Async<> cancel_fetch(Workload& w) {
  const Value x = w.any_value();
  co::Scope scope(co_await asio::this_coro::executor);
  scope.spawn(verify_only(w, x));
  co_await co::sleep(w.short_time());
  scope.cancel();
  co_await scope.join();
}

co::Async<> drop_some(Workload& w) {
  w.values.resize(w.dice.below(w.values.size() + 1));
  co_return;
}

co::Async<> sync_all(Workload& w) {
  const std::string what = "sync";
  // Ops that are issued meanwhile may widen what it can report.
  const co::Result<> synced = co_await w.judged(what, Lineage{.codes = ~0ULL}, w.context.sync());
  if (!synced) w.judge(what, w.everything, synced.error());
}

co::Async<> flood(Workload& w) {
  const co::Device device = w.any_device();
  for (std::size_t left = w.dice.between(2, 12); left > 0; --left) {
    const co::Tensor tensor = pattern(w.dice.pick<std::size_t>({1, 200}), 0);
    device.run("Add", tensor, tensor);
    co_await w.judged("throttle", {}, w.context.throttle());
  }
}

co::Async<> ask_stats(Workload& w) {
  const co::Device device = w.any_device();
  co_await w.judged("stats", lineage_of(device).by_name(), w.context.stats(device.name().task_name()));
}

}  // namespace

void add_dataflow(Repertoire& repertoire) {
  repertoire.ops.add(
      "Blend", [](co::Call& call, const co::Tensor& a, const co::Tensor& b) { return copied(call, blended(a, b)); });
  repertoire.ops.add("Fork",
                     [](co::Call& call, const co::Tensor& x) { return std::tuple(x, copied(call, negated(x))); });
  repertoire.ops.add("Fail", [](const co::Tensor& /*x*/) -> co::Tensor {
    throw co::Error(co::Code::out_of_range, "it was meant to fail");
  });
  repertoire.activities.insert(repertoire.activities.end(), {{"put", 3, put_one},
                                                             {"chain", 8, run_chain},
                                                             {"two outputs", 2, run_two_outputs},
                                                             {"failing op", 1, run_failing},
                                                             {"to", 4, copy_over},
                                                             {"fetch", 6, fetch_one},
                                                             {"ready", 1, await_ready},
                                                             {"deadline", 2, fetch_by_deadline},
                                                             {"cancel", 1, cancel_fetch},
                                                             {"drop", 1, drop_some},
                                                             {"sync", 2, sync_all},
                                                             {"flood", 1, flood},
                                                             {"stats", 1, ask_stats}});
}

}  // namespace simulation
