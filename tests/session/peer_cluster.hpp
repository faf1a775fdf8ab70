#pragma once

// Servers with sessions of their own, on loopback, for a test that plays every rank from its one thread.

#include <coterie/base/asio.hpp>

#include <asio/post.hpp>

#include <map>
#include <set>

#include "support/cluster.hpp"
#include "support/sockets.hpp"

inline constexpr std::size_t kib = 1024;

/// For the data path: the rest of the test runs once with each.
#define EACH_TRANSPORT GENERATE(co::Transport::tcp, co::Transport::automatic)

inline std::vector<int> ranks_below(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

inline std::vector<int> without(std::vector<int> ranks, int rank) {
  std::erase(ranks, rank);
  return ranks;
}

inline std::vector<co::DeviceName> workers(const std::vector<int>& indices) {
  std::vector<co::DeviceName> names;
  names.reserve(indices.size());
  for (const int index : indices) names.emplace_back(task(index));
  return names;
}

/// What `ramp(bytes, first)` sums to over `firsts`.
inline co::Tensor sum_of_ramps(std::size_t bytes, const std::vector<int>& firsts) {
  co::Tensor sum = co::Tensor::empty(co::DType::i32, {bytes / 4});
  int* values = sum.mutable_values<int>().data();
  const int terms = static_cast<int>(firsts.size());
  const int offset = std::accumulate(firsts.begin(), firsts.end(), 0);
  for (int i = 0; i < static_cast<int>(bytes / 4); ++i) values[i] = (i * terms) + offset;
  return sum;
}

/// Holds a loop's thread until it is dropped, as a program does that computes there.
class Freeze {
 public:
  explicit Freeze(const co::Runtime& loop) {
    const auto frozen = std::make_shared<std::promise<void>>();
    const std::future<void> began = frozen->get_future();
    asio::post(loop.executor(), [frozen, thawed = thaw_.get_future().share()] {
      frozen->set_value();
      thawed.wait();
    });
    began.wait();
  }
  Freeze(const Freeze&) = delete;
  Freeze& operator=(const Freeze&) = delete;
  ~Freeze() { thaw_.set_value(); }

 private:
  std::promise<void> thaw_;
};

/// A task's number here is its place in `names`.
struct PeerCluster : Cluster {
  /// Gives each task a port, and starts none. Those that are `apart` get loops of their own, and so can freeze and
  /// crash. The rest share one, where no stall of the machine makes one look silent to another.
  explicit PeerCluster(std::vector<co::DeviceName> tasks, co::ServerOptions common = {}, std::set<int> alone = {})
      : names(std::move(tasks)), options(std::move(common)), apart(std::move(alone)) {
    servers.resize(names.size());
    groups.resize(names.size());
    for (const int index : all()) move(index);
  }
  /// Tasks 0 to `size - 1` of job `worker`, all started.
  explicit PeerCluster(int size, co::ServerOptions common = {}, std::set<int> alone = {})
      : PeerCluster(workers(ranks_below(size)), std::move(common), std::move(alone)) {
    launch(all());
  }

  std::vector<int> all() const { return ranks_below(static_cast<int>(names.size())); }
  co::Session session(int index) const { return servers.at(index).session(); }
  co::Rendezvous rendezvous(int index) const { return session(index).rendezvous(); }

  /// Gives the task a new port, in the cluster of those that start from now on.
  void move(int index) {
    spec.set(*names[index].job(), *names[index].task(), ports.emplace_back(Socket::reserve()).address());
  }
  co::ServerOptions options_of(int index) const {
    co::ServerOptions own = options;
    own.cluster = spec;
    own.task = names.at(index);
    return own;
  }
  void launch(int index, co::ServerOptions own) {
    co::Runtime& loop = apart.contains(index) ? loops[index] : runtime;
    servers.at(index) = loop.wait(co::Server::start(std::move(own)));
  }
  void launch(const std::vector<int>& indices) {
    for (const int index : indices) launch(index, options_of(index));
  }
  /// A task that is apart goes with no goodbye; another stops.
  void kill(int index) {
    if (loops.erase(index) == 0) wait(servers.at(index).stop());
  }
  Freeze freeze(int index) const { return Freeze(loops.at(index)); }

  /// Starts `call(index)` for each of `indices`, in that order.
  template <class Call>
  auto start_on(const std::vector<int>& indices, Call call) const {
    std::vector<decltype(start(call(0)))> waits;
    waits.reserve(indices.size());
    for (const int index : indices) waits.push_back(start(call(index)));
    return waits;
  }
  template <class Call>
  auto wait_on(const std::vector<int>& indices, Call call) const {
    auto waits = start_on(indices, std::move(call));
    std::vector<typename decltype(waits[0].result())::Value> values;
    values.reserve(waits.size());
    for (auto& pending : waits) values.push_back(pending.result().value());
    return values;
  }
  /// Whether a wait that should not end yet has not, after time enough to go wrong on a machine at rest.
  template <class T>
  bool still_waits(const Pending<T>& pending) const {
    wait(co::sleep(30ms));
    return !pending.done();
  }
  void await_nothing_held(const std::vector<int>& indices) const {
    for (const int index : indices) {
      INFO("what task " << index << " holds");
      await_stats(index, holds_nothing);
    }
  }

  // `groups` has each task's view of the group `all`.

  void found(const std::vector<int>& indices) {
    const std::vector<co::Group> founded = wait_on(indices, [&](int index) { return session(index).group("all"); });
    for (std::size_t i = 0; i < indices.size(); ++i) groups[indices[i]] = founded[i];
  }
  void found() { found(all()); }
  std::vector<Pending<co::Tensor>> start_sum(const std::vector<int>& indices, std::size_t bytes) const {
    return start_on(indices, [&](int index) { return groups[index].all_reduce(ramp(bytes, index)); });
  }
  /// Checks that these tasks, and no others, make a group that works, for small tensors and large.
  void check_sums(const std::vector<int>& indices) const {
    for (const std::size_t bytes : {std::size_t{12}, 260 * kib}) {
      const co::Tensor expected = sum_of_ramps(bytes, indices);
      for (Pending<co::Tensor>& sum : start_sum(indices, bytes)) CHECK(sum.get() == expected);
    }
  }

  std::vector<co::DeviceName> names;
  co::ServerOptions options;
  std::set<int> apart;
  std::vector<Socket> ports;
  std::map<int, co::Runtime> loops;
  std::vector<co::Group> groups;
};

/// Checks an error's code, and that it blames task `index` of job `worker`.
template <class... Parts>
void check_blames(const co::Error& error, co::Code code, int index, const Parts&... parts) {
  INFO(error.what());
  CHECK(error.task() == task(index));
  check_error(error, code, task(index), parts...);
}
