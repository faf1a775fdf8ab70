// Simulators that come and go. Each reads the learner's latest weights, tries a change to them, and posts the outcome
// to the learner's mailbox. The learner keeps what works, and never needs to know who is there.
//
// Run it with no arguments. It starts itself again as each `simulator`.

#include <coterie/coterie.hpp>

#include <array>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "support/check.hpp"
#include "support/process.hpp"

namespace co = coterie;
using namespace std::chrono_literals;
using support::check;

namespace {

constexpr std::array<double, 4> goal{3, -1, 4, -2};
constexpr int endless = std::numeric_limits<int>::max();

/// Stands for a costly simulation.
double loss_of(std::span<const double> weights) {
  double sum = 0;
  for (std::size_t i = 0; i < goal.size(); ++i) sum += (weights[i] - goal[i]) * (weights[i] - goal[i]);
  return std::sqrt(sum);
}

/// A message holds these, and then the weights that were tried.
enum Field : std::uint8_t { simulator_id, loss_before, loss_after, first_weight };

co::Async<co::Context> connect_to(std::string address) {
  return co::Context::connect(co::ClusterSpec::parse("learner=" + address), {.peer_timeout = 60s});
}

// A simulator.

co::Async<> play(co::Device learner, int id, int episodes) {
  const co::Variable weights = learner.variable("weights", co::Lifetime::server);
  std::mt19937 random(id);
  std::normal_distribution<double> noise(0, 0.25);
  for (int i = 0; i < episodes; ++i) {
    const co::Tensor latest = co_await weights.read().fetch();
    const double before = loss_of(latest.values<double>());
    std::vector<double> episode{static_cast<double>(id), before, 0};
    for (const double weight : latest.values<double>()) episode.push_back(weight + (before * noise(random)));
    episode[loss_after] = loss_of(std::span(episode).subspan(first_weight));
    const co::Tensor message = co::Tensor::of<double>({episode.size()}, episode);
    co_await learner.post("episodes", message);  // waits while the learner is behind
  }
}

co::Async<> simulate(std::string address, int id, int episodes) {
  const co::Context ctx = co_await connect_to(address);
  const co::Result<> played = co_await co::attempt(play(ctx.device("/job:learner"), id, episodes));
  co_await ctx.close();
  if (played) co_return;
  const co::Code code = played.error().code();
  const bool learner_left = code == co::Code::unavailable || code == co::Code::aborted;
  if (!learner_left) throw co::Error(played.error());
}

// The learner.

struct Learner {
  co::Mailbox episodes;
  co::Variable weights;
  double loss;

  /// Learns from everyone until simulator `id` has posted `count` episodes. Gives the loss that the first began with.
  co::Async<double> learn(int id, int count) {
    double first = 0;
    for (int heard = 0; heard < count;) {
      const co::Message message = co_await episodes.recv();
      const std::span<const double> episode = message.tensor.values<double>();
      if (episode[simulator_id] == id && heard++ == 0) first = episode[loss_before];
      if (episode[loss_after] >= loss) continue;
      loss = episode[loss_after];
      const co::Tensor better = co::Tensor::of<double>({goal.size()}, episode.subspan(first_weight));
      co_await weights.assign(better).ready();
    }
    co_return first;
  }
};

void tell_story(const std::string& program) {
  co::Runtime runtime;
  const co::Server server = runtime.wait(co::Server::start());
  const co::Context ctx = runtime.wait(connect_to(server.address()));
  const co::Tensor zeros = co::Tensor::zeros(co::DType::f64, {goal.size()});
  Learner learner{.episodes = server.mailbox("episodes", co::MailboxCapacity{.messages = 4}),
                  .weights = ctx.device("/job:learner").variable("weights", zeros, co::Lifetime::server),
                  .loss = loss_of(zeros.values<double>())};
  runtime.wait(ctx.sync());
  const auto start = [&](int id, int episodes) {
    return support::Process({program, "simulator", server.address(), std::to_string(id), std::to_string(episodes)});
  };
  const auto learn = [&](int id, int count) { return runtime.wait(co::within(120s, learner.learn(id, count))); };

  support::Process brief = start(0, 30);
  support::Process doomed = start(1, endless);
  learn(0, 30);
  check(brief.wait() == 0, "a simulator posts its 30 episodes and leaves");
  learn(1, 10);
  check(doomed.kill() != 0, "another goes on until it is killed");

  const double so_far = learner.loss;
  support::Process late = start(2, endless);
  check(learn(2, 1) <= so_far, "a newcomer starts from the latest weights");
  for (int round = 0; round < 200 && learner.loss >= 0.01; ++round) learn(2, 10);
  const co::Tensor learnt = runtime.wait(learner.weights.read().fetch());
  check(loss_of(learnt.values<double>()) < 0.01, "the weights reach the goal");

  runtime.wait(ctx.close());
  runtime.wait(server.stop());
  check(late.wait() == 0, "the last simulator ends when the learner does");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 5 && std::string(argv[1]) == "simulator") {
    co::sync_wait(simulate(argv[2], std::stoi(argv[3]), std::stoi(argv[4])));
  } else {
    tell_story(std::filesystem::read_symlink("/proc/self/exe"));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "simulators: %s\n", error.what());
  return 1;
}
