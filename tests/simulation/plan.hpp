#pragma once

#include <coterie/client/context_options.hpp>

#include <cstddef>
#include <string>
#include <vector>

#include "simulation/damage.hpp"
#include "simulation/wires.hpp"

namespace simulation {

/// What is settled before a run begins. The defaults are a small cluster on a calm network.
struct Plan {
  enum class Ending : std::uint8_t { close, close_while_busy, drop, client_crash, client_vanishes };

  static Plan draw(Dice dice);
  std::string str() const;

  /// Hosts 1 to `tasks` are in the first cluster; updates may add the rest, up to `workers`.
  std::size_t tasks = 3;
  std::size_t workers = 4;
  int devices = 1;
  Weather weather{};
  FastPathPlan fast_paths{};

  Time peer_timeout = 2s;
  Time keep_alive = 4s;
  bool allow_missing = false;
  co::Mode mode = co::Mode::async;
  std::string secret{};
  co::Limits limits{};
  /// Whether the limits that refuse work, and do not merely delay it, are within reach.
  bool tight = false;
  Hosts budgeted{};
  std::size_t max_memory = 0;

  /// The lengths of tensors: few, so that operands often match.
  std::vector<std::size_t> lengths{3, 2000};
  std::size_t rounds = 1;
  std::size_t actors = 1;
  std::size_t activities = 10;  // of one actor in one round
  std::size_t faults = 0;       // in one round, at most
  Time pace = 100us;
  Ending ending = Ending::close;

  Time connect_timeout() const { return 2 * peer_timeout; }
};

}  // namespace simulation
