// Activities on traced functions.

#include <fmt/format.h>

#include "simulation/activities.hpp"
#include "simulation/reference.hpp"
#include "simulation/workload.hpp"

namespace simulation {
namespace {

/// Records one more op after `last`, and makes the routine's reference follow.
co::Handle extend(Workload& w, Routine& routine, const co::Handle& input, const co::Handle& last) {
  const co::Device device = w.dice.one_in(6) ? input.device() : w.any_device();
  if (device != input.device()) routine.lineage = routine.lineage | lineage_of(device);
  const auto before = routine.reference;
  const std::size_t choice = w.dice.below(16);

  if (choice == 0) {
    routine.lineage = w.provoke(routine.lineage, co::Code::out_of_range);
    routine.lineage.doomed = true;
    return device.run("Fail", last);
  }
  if (choice <= 2 && !w.routines.empty()) {
    const Routine inner = w.dice.pick_from(w.routines);
    if (inner.length != routine.length) return last.to(device);
    routine.lineage = routine.lineage | inner.lineage;
    routine.captures = routine.captures || inner.captures;
    routine.reference = [before, then = inner.reference](const co::Tensor& x) { return then(before(x)); };
    return inner.function(last);
  }
  if (choice <= 4 && !w.values.empty()) {
    const Value outside = w.dice.pick_from(w.values);
    if (outside.expected.size() != routine.length) return last.to(device);
    routine.lineage = routine.lineage | outside.lineage;
    routine.captures = true;
    routine.reference = [before, y = outside.expected](const co::Tensor& x) { return blended(before(x), y); };
    return device.run("Blend", last, outside.handle);
  }
  if (choice <= 7) {
    const co::Tensor y = pattern(routine.length, w.dice.roll());
    routine.reference = [before, y](const co::Tensor& x) { return blended(before(x), y); };
    return device.run("Blend", last, y);
  }
  if (choice <= 9) {
    routine.reference = [before](const co::Tensor& x) { return negated(before(x)); };
    return device.run<2>("Fork", last)[1];
  }
  // A straight run of standard ops, which a task may execute as one.
  co::Handle sum = last;
  for (std::size_t left = w.dice.between(1, 4); left > 0; --left) {
    routine.reference = [so_far = routine.reference](const co::Tensor& x) { return added(so_far(x), x); };
    sum = device.run("Add", sum, input);
  }
  return sum;
}

Routine trace_routine(Workload& w) {
  Routine routine;
  routine.length = std::min<std::size_t>(w.dice.pick_from(w.cluster.plan.lengths), 2000);
  routine.reference = [](const co::Tensor& x) { return x; };
  routine.function = w.context.trace(w.fresh_name(), [&](const co::Handle& input) {
    co::Handle last = input;
    for (std::size_t left = w.dice.between(1, 5); left > 0; --left) last = extend(w, routine, input, last);
    return last;
  });
  return routine;
}

Value argument_for(Workload& w, const Routine& routine) {
  if (Value kept = w.any_value(); kept.expected.size() == routine.length) return kept;
  const co::Device device = w.any_device();
  return w.put(device, pattern(routine.length, w.dice.roll()));
}

co::Async<> call_function(Workload& w) {
  constexpr std::size_t most_kept = 3;
  const bool fresh = w.routines.empty() || w.dice.one_in(3);
  Routine routine = fresh ? trace_routine(w) : w.dice.pick_from(w.routines);
  if (fresh && w.routines.size() == most_kept) w.routines.erase(w.routines.begin());
  if (fresh) w.routines.push_back(routine);

  co::Step step;
  const bool cancels = w.dice.one_in(8);
  if (cancels || w.dice.one_in(4)) step = w.context.step();
  if (step) routine.function = routine.function.in(step);
  if (cancels) routine.lineage = w.provoke(routine.lineage, co::Code::cancelled);
  std::vector<Value> results;
  for (std::size_t left = w.dice.between(1, 3); left > 0; --left) {
    w.cluster.world.note("  calling " + routine.function.name());
    results.push_back(routine.call(argument_for(w, routine)));
  }
  if (cancels) {
    co_await co::sleep(w.short_time());
    step.cancel();
  }
  w.keep(results.front());
  if (!w.dice.one_in(3)) co_await w.verify(results.back());
}

}  // namespace

void add_functions(Repertoire& repertoire) { repertoire.activities.push_back({"function", 6, call_function}); }

}  // namespace simulation
