// The part of `LinkTable` that sends signs of life, and judges those of others.

#include <coterie/base/async.hpp>

#include <fmt/format.h>

#include "membership/link_table.hpp"

namespace coterie::detail {

void LinkTable::beat() {
  unchecked_ += Silence::beat_for(setup_.peer_timeout);
  const bool checks_hosts = unchecked_ >= Duration(5.0);
  if (checks_hosts) unchecked_ = {};
  std::vector<std::pair<MemberId, std::string>> silent;
  for (const auto& [member, entry] : entries_) {
    if (!entry->link) continue;
    const Heartbeat heartbeat = policy_.heartbeat_for(member);
    const bool timed_out = entry->silence.beat(entry->link->heard());
    if (heartbeat == Heartbeat::ping_and_judge && timed_out) {
      silent.emplace_back(member,
                          fmt::format("it was silent for more than {} (peer_timeout)", describe(setup_.peer_timeout)));
    } else if (checks_hosts && heartbeat != Heartbeat::ping_and_judge && entry->link->stream().host_is_gone()) {
      silent.emplace_back(member, "its host has not answered for two minutes");
    } else if (heartbeat == Heartbeat::ping_and_judge ||
               (heartbeat == Heartbeat::echo && entry->silence.heard_lately())) {
      entry->link->ping();
    }
  }
  for (const auto& [member, why] : silent) {
    if (const Entry* entry = find(member); entry != nullptr && entry->link)
      policy_.on_broken(member, Error(Code::deadline_exceeded, why), true);
  }
}

void LinkTable::ping_for(MemberId member, Duration timeout) {
  const Duration own = setup_.peer_timeout;
  const bool judges = timeout > Duration::zero() && (own <= Duration::zero() || timeout < own);
  find_or_add(member).judges = judges;
  if (!judges || Silence::beat_for(timeout) >= ping_period_) return;
  ping_period_ = Silence::beat_for(timeout);
  ping_judges();
}

void LinkTable::ping_judges() {
  if (closed_) return;
  Clock& clock = Loop::of(setup_.executor)->clock();
  next_ping_ = clock.set_alarm(setup_.executor, later(clock.now(), ping_period_), [weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self) return;
    for (const auto& [member, entry] : self->entries_) {
      if (entry->judges && entry->link) entry->link->ping();
    }
    self->ping_judges();
  });
}

}  // namespace coterie::detail
