// Tells the log whom the server's own session has long been waiting for.

#include <cmath>

#include <fmt/format.h>

#include "base/text.hpp"
#include "server/service.hpp"
#include "session/peer_session.hpp"

namespace coterie::detail {

Async<> Service::log_long_waits(std::shared_ptr<Service> self) {
  const Duration least = self->long_wait_;
  const auto doublings = [&](Duration waited) { return waited < least ? -1 : std::ilogb(waited / least); };
  for (Instant looked = coarse_now();;) {
    co_await sleep(std::max(least / 4, Duration(0.01)));
    if (!self->own_session_) co_return;
    const Duration passed = coarse_now() - looked;
    looked = coarse_now();
    StatusBuilder builder(true);
    self->own_session_->core()->add_to(builder);
    const TaskStatus status = std::move(builder).finish();
    int lines_left = 3;
    for (const Wait& wait : status.waits) {
      if (wait.awaited.empty() || doublings(wait.waited) == doublings(wait.waited - passed) || lines_left-- <= 0)
        continue;
      log(self->log_, LogLevel::warning,
          fmt::format("waiting for {} for {} now: {}", list_names(wait.awaited), describe(wait.waited),
                      plain_text(wait.what)));
    }
  }
}

}  // namespace coterie::detail
