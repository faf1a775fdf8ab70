#pragma once

#include <coterie/base/error.hpp>
#include <coterie/cluster/device_name.hpp>

#include <bitset>
#include <cstddef>
#include <initializer_list>
#include <set>
#include <utility>

namespace simulation {

/// A machine, which runs one process at a time. The client's is 0, and worker task N's is N.
using Host = std::size_t;
inline constexpr Host client_host = 0;
using Hosts = std::bitset<1088>;

inline Host host_of(const coterie::DeviceName& name) { return static_cast<Host>(name.task().value_or(0)); }
inline coterie::DeviceName task_of(Host host) {
  return coterie::DeviceName::of_task(host == client_host ? "client" : "worker", static_cast<int>(host));
}

/// All that a result depends on, and so all that may rightly spoil it.
struct Lineage {
  Hosts hosts{};
  /// Errors that the workload has asked for, by a failing op, a deadline or a cancellation.
  std::bitset<32> codes{};
  /// It depends on an op that always fails.
  bool doomed = false;
  /// Where it looks for a task or a resource by name, which may be gone once that host is harmed.
  Hosts named{};

  static Lineage of(std::initializer_list<Host> hosts) {
    Lineage lineage;
    for (const Host host : hosts) lineage.hosts.set(host);
    return lineage;
  }
  Lineage allowing(coterie::Code code) const {
    Lineage wider = *this;
    wider.codes.set(static_cast<std::size_t>(code));
    return wider;
  }
  Lineage by_name() const { return {hosts, codes, doomed, hosts}; }
  bool allows(coterie::Code code) const { return codes.test(static_cast<std::size_t>(code)); }

  friend Lineage operator|(const Lineage& a, const Lineage& b) {
    return {a.hosts | b.hosts, a.codes | b.codes, a.doomed || b.doomed, a.named | b.named};
  }
};

/// What has been harmed since the cluster was last whole. Delays within the timeouts harm nothing.
struct Damage {
  Hosts struck{};
  /// Removed or moved by an update.
  Hosts retired{};
  std::set<std::pair<Host, Host>> links{};
  /// The pairs of hosts that a partition has parted, the lower first.
  std::set<std::pair<Host, Host>> partitions{};

  void strike_link(Host a, Host b) {
    if (a == client_host || b == client_host) {
      struck.set(a + b);
    } else {
      links.emplace(a, b);
    }
  }

  /// Those of `hosts` that an error may name. A link between workers counts only for what needs both its ends.
  Hosts suspects(const Hosts& hosts) const {
    Hosts found = hosts & (struck | retired);
    for (const auto& [a, b] : links) {
      if (hosts.test(a) && hosts.test(b)) found.set(a).set(b);
    }
    return found;
  }
};

}  // namespace simulation
