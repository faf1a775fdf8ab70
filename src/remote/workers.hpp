#pragma once

#include <coterie/client/remote_call.hpp>

#include <array>
#include <deque>
#include <list>
#include <unordered_map>

namespace coterie::detail {

/// A pool's workers with their calls in flight, sorted by how free they are, so that choosing one takes constant time.
class PoolWorkers {
 public:
  enum class Load : std::uint8_t {
    idle,        // it has no call
    has_thread,  // a call would start at once
    has_room,    // a call would wait there, briefly
    full,
  };

  struct Flight {
    CallPtr call;
    Instant sent;
    std::size_t bytes = 0;
    bool recalled = false;
  };

  struct Worker {
    std::uint32_t number = 0;
    DeviceName task{};
    /// How many calls it runs at once, and how many it is given at once.
    std::size_t threads = 1;
    std::size_t window = 1;
    /// The shortest time that a call has spent outside its kernel.
    Duration latency = Duration::max();
    std::deque<Flight> flights{};  // in the order of their sending
    std::size_t bytes = 0;
    /// The queued calls whose handles it holds.
    std::deque<CallPtr> preferred{};
    /// Whether `preferred` has not been empty since the last review.
    bool behind = false;
    bool leaving = false;
    /// The call that is to have the worker to itself.
    const RemoteCall* isolated = nullptr;
    Load load = Load::full;
    std::list<Worker*>::iterator place{};
  };

  /// With `in_flight`, windows are fixed: see `PoolOptions`.
  explicit PoolWorkers(std::size_t in_flight) : in_flight_(in_flight) {}

  /// Adds those of `present` that are new, and marks all others as `leaving`.
  void update(const std::vector<CallPort::Worker>& present);
  /// Gives it, for its calls.
  Worker remove(Worker& worker);
  Worker* find(std::uint32_t number) noexcept;
  /// Calls `f` for each worker, in the order of their numbers.
  template <class F>
  void for_each(F f) {
    for (Worker* worker : sorted_) f(*worker);
  }

  /// The worker to give a call to; null if none is as free as `most`.
  Worker* choose(Load most) const noexcept;
  /// The workers that are not `leaving`.
  std::size_t live() const noexcept { return live_; }
  /// The calls in flight that wait for a thread.
  std::size_t backlog() const noexcept { return backlog_; }

  void add_flight(Worker& worker, const CallPtr& call, Instant now, bool isolated);
  /// Lets the worker have other calls beside its `isolated` one.
  void end_isolation(Worker& worker) {
    worker.isolated = nullptr;
    file(worker);
  }
  /// `ran` is empty if the worker declined the call.
  void end_flight(Worker& worker, const RemoteCall& call, Instant now, std::optional<Duration> ran);

 private:
  std::list<Worker*>& list_of(Load load) noexcept { return by_load_[static_cast<std::size_t>(load)]; }
  void file(Worker& worker);

  const std::size_t in_flight_;
  std::unordered_map<std::uint32_t, Worker> workers_;
  std::vector<Worker*> sorted_;
  std::array<std::list<Worker*>, 4> by_load_;
  std::size_t live_ = 0;
  std::size_t backlog_ = 0;
};

}  // namespace coterie::detail
