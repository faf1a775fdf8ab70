#pragma once

#include <coterie/coterie.hpp>

#include <span>
#include <string_view>

#include "measure.hpp"

namespace bench {

/// Has `count` things at once, and gives their time. The handle is `matrix()`, on the context's one worker.
struct Trial {
  std::string_view name, things;
  int count;
  co::Async<Microseconds> (*run)(co::Context, co::Handle, int count);
};

/// Waits that are cancelled, queues, and things with names.
std::span<const Trial> wait_trials();

}  // namespace bench
