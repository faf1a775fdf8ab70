#pragma once

#include <coterie/client/context.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "simulation/cluster.hpp"
#include "simulation/faults.hpp"

namespace simulation {

/// A handle, with what it must turn out to hold.
struct Value {
  co::Handle handle{};
  co::Tensor expected{};
  Lineage lineage{};
};

/// A traced function of one input, with what it must compute.
struct Routine {
  co::Function function{};
  std::function<co::Tensor(const co::Tensor&)> reference{};
  std::size_t length = 0;
  Lineage lineage{};
  /// Whether it holds a handle from outside, and so cannot survive the loss of that handle's task.
  bool captures = false;

  Value call(const Value& x) const { return {function(x.handle), reference(x.expected), lineage | x.lineage}; }
};

/// Words that differ by position and by `salt`.
co::Tensor pattern(std::size_t length, std::uint64_t salt);

/// The simulated client program: what its activities share, and the judge of what they are told.
class Workload {
 public:
  Workload(Cluster& machines, Dice seeded) : cluster(machines), dice(seeded), faults(machines, dice.fork()) {}

  // Drawing.

  /// Mostly a worker's, lost or not, and sometimes the client's own.
  co::Device any_device();
  co::Device any_worker();
  co::Tensor any_tensor();
  /// One that has been kept, or else a fresh one.
  Value any_value();
  Value put(const co::Device& device, const co::Tensor& tensor);
  void keep(Value value);
  std::string fresh_name() { return "name" + std::to_string(++names_); }
  /// Often too short for a round trip.
  Time short_time() { return up_to(dice, 30 * cluster.plan.weather.latency + 2ms); }

  // Judging.

  /// Awaits `wait`. It is a violation if that never ends, or ends in a way that `lineage` does not account for.
  template <class T>
  co::Async<co::Result<T>> judged(std::string what, Lineage lineage, co::Async<T> wait) {
    const std::size_t number = begin_wait(what);
    try {
      co::Result<T> result = co_await co::attempt(std::move(wait));
      end_wait(number, lineage, result ? nullptr : &result.error());
      co_return result;
    } catch (const std::exception&) {
      waits_.erase(number);  // it was cancelled
      throw;
    }
  }
  /// Fetches the value and compares it. False if that failed, with good reason.
  co::Async<bool> verify(Value value);
  void compare(const co::Tensor& got, const co::Tensor& expected);
  void judge(const std::string& what, const Lineage& lineage, const co::Error& error);
  void expect(bool holds, const std::string& rule);
  /// Says that work which has been issued may fail with `code`, so that `sync` may too.
  Lineage provoke(const Lineage& lineage, co::Code code);
  /// For a wait on the context's rendezvous, which an activity that fails half-way aborts.
  static Lineage rendezvous_lineage(const Lineage& lineage) { return lineage.allowing(abort_code); }
  /// Nothing in the runtime makes this one here, so it can only have come from `Rendezvous::abort`.
  static constexpr co::Code abort_code = co::Code::permission_denied;
  /// The waits that have begun and not ended.
  std::string open_waits() const;

  Cluster& cluster;
  Dice dice;
  Faults faults;
  co::Context context;
  std::vector<Value> values;
  std::vector<Routine> routines;
  /// What `sync` depends on.
  Lineage everything = Lineage{.hosts = Hosts().set()}.by_name();
  bool closed = false;
  bool rendezvous_aborted = false;

  /// What updates have asked for, and how many of them must, and may, have been committed.
  struct Membership {
    co::ClusterSpec wanted{};
    std::size_t in_flight = 0;
    std::uint64_t least_view = 0;
    std::uint64_t most_view = 0;
  } membership;

  /// Waits that ended with a value, and with an error.
  std::size_t successes = 0;
  std::size_t errors = 0;

 private:
  std::size_t begin_wait(const std::string& what);
  void end_wait(std::size_t number, const Lineage& lineage, const co::Error* error);
  bool accounts_for(const Lineage& lineage, const co::Error& error) const;

  std::size_t names_ = 0;
  std::size_t waits_begun_ = 0;
  std::map<std::size_t, std::string> waits_;
};

inline Lineage lineage_of(const co::Device& device) { return Lineage::of({host_of(device.name())}); }

}  // namespace simulation
