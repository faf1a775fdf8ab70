// Activities that pass tensors by name: rendezvous channels and mailboxes.

#include <algorithm>

#include <fmt/format.h>

#include "simulation/activities.hpp"
#include "simulation/workload.hpp"

namespace simulation {
namespace {

/// Both ends of a channel work out the same values from it.
struct Script {
  std::string channel;
  std::uint32_t seed = 0;
  std::vector<std::int64_t> lengths;
  /// Whether the listener also uses `recv_any`. Within one task that is no use: it fails once every other is lost.
  bool from_any = false;

  co::Tensor line(std::size_t i) const { return pattern(static_cast<std::size_t>(lengths[i]), seed + i); }
};

/// Says whether a wait ended in time. Any other error is thrown.
template <class T>
bool in_time(const co::Result<T>& result) {
  if (!result && result.error().code() != co::Code::deadline_exceeded) throw co::Error(result.error());
  return result.has_value();
}

co::Async<> speak(co::Rendezvous rendezvous, co::DeviceName to, Script script) {
  Dice dice(script.seed);
  for (std::size_t i = 0; i < script.lengths.size(); ++i) {
    if (dice.one_in(3)) co_await co::sleep(up_to(dice, 2ms));
    const co::Tensor tensor = script.line(i);
    bool sent = dice.one_in(4) && rendezvous.try_send(to, script.channel, tensor);
    if (!sent && dice.one_in(4)) {
      const Time limit = up_to(dice, 1ms);
      sent = in_time(co_await co::attempt(co::within(limit, rendezvous.send(to, script.channel, tensor))));
    }
    if (!sent) co_await rendezvous.send(to, script.channel, tensor);
  }
}

co::Async<co::Tensor> hear(co::Rendezvous rendezvous, co::DeviceName from, std::string channel, bool from_any) {
  if (!from_any) co_return co_await rendezvous.recv(from, channel);
  // Not `attempt`, which drops an error that meets a cancellation: here the error stands for a value.
  try {
    co::Message message = co_await rendezvous.recv_any(channel);
    if (message.from != from) throw co::Error(co::Code::data_loss, "a value came from " + message.from.str());
    co_return std::move(message.tensor);
  } catch (const co::Error& error) {
    const bool lost = error.code() == co::Code::unavailable || error.code() == co::Code::aborted;
    if (!lost || error.task().empty() || host_of(error.task()) == host_of(from)) throw;
  }
  // Once every other task is lost it may name any of them, but then the sender is lost too.
  co_await rendezvous.recv(from, channel);
  throw co::Error(co::Code::data_loss, "recv_any gave up on a sender that is alive");
}

co::Async<> listen_to(co::Rendezvous rendezvous, co::DeviceName from, Script script) {
  Dice dice(~script.seed);
  for (std::size_t i = 0; i < script.lengths.size(); ++i) {
    if (dice.one_in(3)) co_await co::sleep(up_to(dice, 2ms));
    const bool from_any = dice.one_in(4) && script.from_any;
    co::Result<co::Tensor> got;
    bool heard = false;
    if (dice.one_in(3)) {
      const Time limit = up_to(dice, 1ms);
      got = co_await co::attempt(co::within(limit, hear(rendezvous, from, script.channel, from_any)));
      heard = in_time(got);
    }
    if (!heard) got = co_await hear(rendezvous, from, script.channel, from_any);
    if (*got != script.line(i)) throw co::Error(co::Code::data_loss, fmt::format("value {} is out of order", i));
  }
}

/// The same ends, as kernels.
template <auto end>
co::Async<> play_script(co::Call& call) {
  Script script{call.attr<std::string>("channel"), call.attr<std::uint32_t>("seed"),
                call.attr<std::vector<std::int64_t>>("lengths"), call.attr<bool>("from_any")};
  return end(call.rendezvous(), call.attr<std::string>("peer"), std::move(script));
}

/// One channel from one device to another, in a step or else in the context's own rendezvous.
struct Talk {
  Workload& w;
  co::Step step{};
  co::Device speaker{};
  co::Device listener{};
  Script script{};
  Lineage lineage{};
  bool given_up = false;

  co::Rendezvous rendezvous() const { return step ? step.rendezvous() : w.context.rendezvous(); }

  /// What a program must do when one end has failed, lest the other wait for ever.
  void give_up() {
    if (std::exchange(given_up, true)) return;
    w.cluster.world.note("  giving up " + script.channel);
    if (step && w.dice.one_in(2)) return step.cancel();
    if (!step) w.rendezvous_aborted = true;
    rendezvous().abort(co::Error(Workload::abort_code, "the talk was given up"));
  }
};

co::Async<> play_end(Talk& talk, bool speaks, bool as_kernel) {
  const co::Device here = speaks ? talk.speaker : talk.listener;
  const co::DeviceName peer = (speaks ? talk.listener : talk.speaker).name();
  const Script& script = talk.script;
  if (!as_kernel) co_return co_await (speaks ? speak : listen_to)(talk.rendezvous(), peer, script);
  const co::Device device = talk.step ? talk.step.device(here) : here;
  const co::Handle done = device.run(speaks ? "Speak" : "Listen", co::attr("channel", script.channel),
                                     co::attr("seed", script.seed), co::attr("lengths", script.lengths),
                                     co::attr("from_any", script.from_any), co::attr("peer", peer.str()));
  co_await done.ready();
}

co::Async<> take_part(Talk& talk, bool speaks) {
  Workload& w = talk.w;
  const co::DeviceName here = (speaks ? talk.speaker : talk.listener).name();
  const bool as_kernel = host_of(here) != client_host || (w.cluster.plan.mode == co::Mode::async && w.dice.one_in(3));
  const std::string what =
      fmt::format("{} {} on {}", speaks ? "sending" : "receiving", talk.script.channel, here.str());
  const co::Result<> ended = co_await w.judged(what, talk.lineage, play_end(talk, speaks, as_kernel));
  if (ended) co_return;
  const co::Code code = ended.error().code();
  if (code == co::Code::cancelled || (talk.step && code == Workload::abort_code)) {
    w.expect(talk.given_up, "a channel was cancelled or aborted, though nobody asked for that");
  }
  talk.give_up();
}

/// A sender that is lost after its last send reports no error, and a receive from anyone, or from the sender's
/// replacement, then waits by right. So does a receive from anyone while a partition keeps the sender from it. Nothing
/// else needs watching: a mere cut must end the wait by itself.
co::Async<> watch_speaker(Talk& talk) {
  const Damage& damage = talk.w.cluster.damage;
  const Host host = host_of(talk.speaker.name());
  const Host listener = host_of(talk.listener.name());
  for (Time pause = 5ms;; pause = std::min(4 * pause, talk.w.cluster.plan.peer_timeout)) {
    co_await co::sleep(pause);
    if (host != client_host && (damage.struck | damage.retired).test(host)) co_return talk.give_up();
    if (talk.script.from_any && damage.partitions.contains(std::minmax(host, listener))) co_return talk.give_up();
  }
}

co::Async<> converse(Workload& w) {
  Talk talk{w};
  if (w.rendezvous_aborted || w.dice.one_in(2)) talk.step = w.context.step();
  talk.speaker = w.any_device();
  talk.listener = w.any_device();
  // In `Mode::sync` two kernels cannot run at once.
  if (w.cluster.plan.mode == co::Mode::sync || w.dice.one_in(4)) {
    (w.dice.one_in(2) ? talk.speaker : talk.listener) = w.context.local();
  }
  talk.script = {w.fresh_name(),
                 static_cast<std::uint32_t>(w.dice.roll()),
                 {},
                 host_of(talk.speaker.name()) != host_of(talk.listener.name())};
  talk.script.from_any = talk.script.from_any && talk.script.seed % 2 == 0;
  for (std::size_t left = 1 + w.dice.any_scale(8); left > 0; --left) {
    talk.script.lengths.push_back(static_cast<std::int64_t>(w.dice.pick_from(w.cluster.plan.lengths)));
  }
  talk.lineage = w.provoke((lineage_of(talk.speaker) | lineage_of(talk.listener)).by_name(), Workload::abort_code);
  if (talk.step) talk.lineage = w.provoke(talk.lineage, co::Code::cancelled);

  co::Scope watch(co_await asio::this_coro::executor);
  watch.spawn(watch_speaker(talk));
  co_await co::all(take_part(talk, true), take_part(talk, false));
  watch.cancel();
  co_await watch.join();
  if (talk.step) co_await w.judged("the end of a step", {}, talk.step.end());
}

/// What was accepted comes out once and in order, and what was refused never.
co::Async<> post_mail(Workload& w) {
  const co::Device device = w.any_worker();
  const Host host = host_of(device.name());
  std::vector<co::Tensor> offered, accepted;
  for (std::size_t left = w.dice.between(1, 5); left > 0; --left) {
    const std::size_t length = 1 + w.dice.pick_from(w.cluster.plan.lengths);
    const co::Tensor tensor = pattern(length, w.dice.roll());
    bool taken = true;
    if (w.dice.one_in(3)) {
      const co::Result<bool> tried = co_await w.judged("try_post", lineage_of(device), device.try_post(inbox, tensor));
      if (!tried) co_return;
      taken = *tried;
    } else {
      const co::Result<> posted = co_await w.judged("post", lineage_of(device), device.post(inbox, tensor));
      if (!posted) co_return;
    }
    offered.push_back(tensor);
    if (taken) accepted.push_back(tensor);
  }

  for (Time pause = 1ms; !w.cluster.damage.struck.test(host); pause *= 2) {
    std::vector<co::Tensor> received = w.cluster.mail(host);
    std::erase_if(received, [&](const co::Tensor& got) { return std::ranges::find(offered, got) == offered.end(); });
    if (received.size() >= accepted.size() || pause > 4 * w.cluster.plan.peer_timeout) {
      co_return w.expect(received == accepted, "a mailbox gave other messages than it had accepted");
    }
    co_await co::sleep(pause);
  }
}

}  // namespace

void add_messages(Repertoire& repertoire) {
  repertoire.ops.add("Speak", play_script<speak>);
  repertoire.ops.add("Listen", play_script<listen_to>);
  repertoire.activities.push_back({"talk", 6, converse});
  repertoire.activities.push_back({"mail", 2, post_mail});
}

}  // namespace simulation
