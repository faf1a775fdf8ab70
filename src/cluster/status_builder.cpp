#include "cluster/status_builder.hpp"

#include <coterie/base/version.hpp>

#include <algorithm>
#include <array>

namespace coterie {

std::string_view to_string(Wait::Kind kind) noexcept {
  constexpr std::array<std::string_view, 4> names{"op", "receive", "send", "collective"};
  return static_cast<std::size_t>(kind) < names.size() ? names[static_cast<std::size_t>(kind)] : "unknown";
}

namespace detail {

void StatusBuilder::begin_session(std::uint64_t context, ViewPtr view) {
  context_ = context;
  view_ = std::move(view);
}

DeviceName StatusBuilder::task_of(MemberId member) const {
  const View::Member* known = view_->find(member);
  return known != nullptr ? known->task : DeviceName();
}

void StatusBuilder::add_link(MemberId peer, LinkStatus link) {
  constexpr std::size_t most_links = 16'384;
  link.peer = task_of(peer);
  link.context = context_;
  if (status_.links.size() < most_links) status_.links.push_back(std::move(link));
}

void StatusBuilder::add_wait(Wait::Kind kind, std::string what, StepId step, Instant since,
                             std::vector<DeviceName> awaited) {
  constexpr std::size_t most_awaited = 16;
  std::erase(awaited, DeviceName());
  awaited.resize(std::min(awaited.size(), most_awaited));
  status_.waits.push_back({kind, std::move(what), context_,
                           step != 0 ? std::optional(to_public_step(step)) : std::nullopt, std::move(awaited),
                           std::max<Duration>(now_ - since, Duration::zero())});
  if (status_.waits.size() == 2 * most_waits) keep_longest();
}

void StatusBuilder::keep_longest() {
  std::vector<Wait>& waits = status_.waits;
  std::ranges::sort(waits, std::greater<>(), &Wait::waited);
  if (waits.size() <= most_waits) return;
  status_.unlisted_waits += waits.size() - most_waits;
  waits.resize(most_waits);
}

TaskStatus StatusBuilder::finish() && {
  keep_longest();
  status_.version = version();
  return std::move(status_);
}

}  // namespace detail
}  // namespace coterie
