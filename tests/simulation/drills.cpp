#include "simulation/drills.hpp"

#include <array>

#include "simulation/reference.hpp"
#include "simulation/workload.hpp"

namespace simulation {

/// Tells whether a process has written to a socket since the watch began, and is still in the same turn.
class WriteWatch {
 public:
  explicit WriteWatch(const Process& process) : process_(process), turns_(process.turns()), writes_(process.writes()) {}

  bool wrote_at_once() const noexcept { return process_.turns() == turns_ && process_.writes() != writes_; }

 private:
  const Process& process_;
  std::uint64_t turns_;
  std::uint64_t writes_;
};

namespace {

co::Async<> count_if_direct(World& world, const Process& process, co::Async<> send) {
  const WriteWatch watch(process);
  co_await std::move(send);
  if (watch.wrote_at_once()) ++world.taken.direct_sends;
}

/// Issues a chain of more ops than one batch holds, without suspending.
co::Async<> issue_burst(Workload& w) {
  if (w.cluster.plan.mode == co::Mode::sync) co_return;  // each op would take a round trip, and no batch would fill
  const co::Device device = w.any_worker();
  const Value x = w.put(device, pattern(2, w.dice.roll()));
  // Another worker's batch leaves early with this one, but a batch for the client's own task holds both back.
  const co::Device other = w.any_device();
  const Value y = w.put(other, pattern(2, w.dice.roll()));
  const co::Handle near = y.handle.to(device);
  Value sum{x.handle, x.expected, x.lineage | y.lineage};
  for (std::size_t left = w.dice.pick<std::size_t>({260, 260, 520}); left > 0; --left) {
    const WriteWatch watch(*w.cluster.process(client_host));
    sum.handle = device.run("Add", sum.handle, near);
    if (watch.wrote_at_once()) ++w.cluster.world.taken.early_batches;
    sum.expected = added(sum.expected, y.expected);
  }
  co_await w.verify(std::move(sum));
}

/// Sends a value that nobody receives, which the end of its step must free.
co::Async<> send_unreceived(Workload& w) {
  const co::Step step = w.context.step();
  const co::Device device = w.any_worker();
  co::Async<> send = step.rendezvous().send(device.name(), "unreceived", w.any_tensor());
  const Process& client = *w.cluster.process(client_host);
  co_await w.judged("an unreceived send", lineage_of(device),
                    count_if_direct(w.cluster.world, client, std::move(send)));
  co_await w.judged("the end of a step", {}, step.end());
}

}  // namespace

std::span<const Activity> client_drills() {
  static constexpr std::array drills{Activity{"burst", 5, issue_burst},
                                     Activity{"unreceived send", 4, send_unreceived}};
  return drills;
}

co::Async<> peers::peer_drill(Troupe* troupe, std::shared_ptr<Player> player, co::StepId step) {
  World& world = troupe->world;
  const Process& process = *player->process;
  const co::Group group = player->latest_group.in_step(step);
  const co::Rendezvous rendezvous = player->server.session().rendezvous(step);
  const std::vector<co::DeviceName> members = group.members();
  const auto rank = static_cast<std::size_t>(group.rank());
  const std::size_t next = (rank + 1) % members.size();
  const std::size_t previous = (rank + members.size() - 1) % members.size();

  Dice script(step);  // every member draws the same
  for (std::size_t left = members.size() > 8 ? 2 : 8; left > 0; --left) {
    const auto length = script.pick<std::size_t>({1, 1, 300, 9000});
    const std::uint64_t salt = script.roll();
    if (script.one_in(2)) {
      const WriteWatch watch(process);
      co::Async<co::Tensor> started = group.all_reduce(pattern(length, salt + rank), co::Reduce::sum);
      if (watch.wrote_at_once()) ++world.taken.inline_collectives;
      const co::Tensor sum = co_await std::move(started);
      co::Tensor expected = pattern(length, salt);
      for (std::size_t i = 1; i < members.size(); ++i) expected = added(expected, pattern(length, salt + i));
      troupe->expect(*player, sum == expected, "the drill's all_reduce gave a wrong result");
    } else {
      // A tensor that was lent goes back as a reference to the lender's own memory.
      co_await count_if_direct(world, process, rendezvous.send(members[next], "out", pattern(length, salt + rank)));
      co::Tensor received = co_await rendezvous.recv(members[previous], "out");
      troupe->expect(*player, received == pattern(length, salt + previous), "the drill received a wrong tensor");
      co_await count_if_direct(world, process, rendezvous.send(members[previous], "back", std::move(received)));
      const co::Tensor echo = co_await rendezvous.recv(members[next], "back");
      troupe->expect(*player, echo == pattern(length, salt + rank), "the drill's echo differs from what was sent");
    }
  }
}

}  // namespace simulation
