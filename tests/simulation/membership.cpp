// Activities that change the cluster, or watch it change.

#include <fmt/format.h>

#include "simulation/activities.hpp"
#include "simulation/workload.hpp"

namespace simulation {
namespace {

/// Adds, removes or moves one task of the wanted cluster.
void change_a_task(Workload& w) {
  co::ClusterSpec& wanted = w.membership.wanted;
  const Host host = w.dice.between(1, w.cluster.plan.workers);
  const int index = static_cast<int>(host);
  const bool present = wanted.contains("worker", index);
  // Updates that overlap may take their turns in either order, so an earlier one may undo an addition.
  if (present || w.membership.in_flight != 0) w.cluster.damage.retired.set(host);
  if (present && wanted.size() > 1 && !w.dice.one_in(3)) return wanted.erase("worker", index);
  const bool moves = present && wanted.address("worker", index) == Wires::address_of(host);
  wanted.set("worker", index, Wires::address_of(host, moves ? "alias" : "host"));
}

co::Async<> update_cluster(Workload& w) {
  Workload::Membership& membership = w.membership;
  for (std::size_t left = w.dice.below(3); left > 0; --left) change_a_task(w);
  const co::ClusterSpec spec = membership.wanted;
  Lineage lineage;
  for (const co::ClusterSpec::Task& task : spec.tasks()) lineage.hosts.set(host_of(task.name()));

  co::Async<> update = w.context.update(spec);
  const bool hurried = w.dice.one_in(6);
  const std::string what = "update to " + spec.str();
  const std::uint64_t view_before = w.context.view_id();
  const std::uint64_t number = ++membership.most_view;
  const bool first_in_line = membership.in_flight++ == 0;
  co::Result<> updated;
  if (hurried) {
    const Time limit = w.short_time();
    updated =
        co_await w.judged(what, lineage.allowing(co::Code::deadline_exceeded), co::within(limit, std::move(update)));
  } else {
    updated = co_await w.judged(what, lineage, std::move(update));
  }
  --membership.in_flight;
  if (updated) ++membership.least_view;
  if (w.closed) co_return;

  const bool timed_out = !updated && updated.error().code() == co::Code::deadline_exceeded;
  if (!updated && !timed_out) {
    w.expect(w.cluster.damage.struck.test(host_of(updated.error().task())), "an update failed for a healthy task");
  }
  if (!first_in_line || membership.most_view != number || timed_out) co_return;
  w.expect(w.context.view_id() == view_before + (updated ? 1 : 0), "an update raises the view id by one, or fails");
  if (updated) w.expect(w.context.cluster() == spec, "an update succeeded, but the cluster is another");
}

co::Async<> await_silence(Workload& w, co::Device device) {
  const Lineage lineage = w.rendezvous_lineage(lineage_of(device));
  const std::string name = w.fresh_name();
  const co::Result<co::Tensor> got =
      co_await w.judged("recv of nothing", lineage, w.context.rendezvous().recv(device.name(), name));
  w.expect(!got, "a value came that nobody sent");
}

/// A receive that nobody will meet must end by itself if its sender is lost.
co::Async<> keep_vigil(Workload& w) {
  const co::Device device = w.any_worker();
  co::Scope scope(co_await asio::this_coro::executor);
  scope.spawn(await_silence(w, device));
  w.faults.strike_soon();
  co_await co::sleep(w.short_time());
  if (device.alive()) scope.cancel();
  co_await scope.join();
}

}  // namespace

void add_membership(Repertoire& repertoire) {
  repertoire.activities.push_back({"update", 4, update_cluster});
  repertoire.activities.push_back({"vigil", 1, keep_vigil});
}

}  // namespace simulation
