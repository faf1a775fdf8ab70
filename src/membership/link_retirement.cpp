// The part of `LinkTable` that closes links which only calls have used. The task that forms a group, gathers addresses
// or draws step ids is called by every other, and would otherwise keep a link to each.
//
// One end stops sending and calls `Retire`. If the other does not need the link either, it closes it, with nothing left
// in flight. Neither counts the other as lost, and either may dial again.

#include <coterie/base/async.hpp>

#include <algorithm>

#include "membership/link_table.hpp"

namespace coterie::detail {
namespace {

/// A table with no more links than this keeps them all.
constexpr std::size_t few_links = 16;

Async<Reply> refuse_to_retire() { co_return Done{}; }

}  // namespace

void LinkTable::review_links_later() {
  if (review_ || closed_ || entries_.size() <= few_links || !policy_.retires_links()) return;
  Clock& clock = Loop::of(setup_.executor)->clock();
  review_ = clock.set_alarm(setup_.executor, later(clock.now(), Duration(1.0)), [weak = weak_from_this()] {
    if (const auto self = weak.lock(); self && !self->closed_) self->retire_idle_links();
  });
}

void LinkTable::retire_idle_links() {
  review_.reset();
  const auto linked = std::ranges::count_if(entries_, [](const auto& entry) { return entry.second->link != nullptr; });
  if (std::cmp_less_equal(linked, few_links)) return;
  std::vector<std::shared_ptr<Entry>> spare;
  for (const auto& [member, entry] : entries_) {
    if (entry->link && !entry->needed && !entry->retiring) spare.push_back(entry);
  }
  // Some other task must notice if this one restarts: see `AddressExchange::stay_registered`. So the first, the middle
  // and the last are kept, which are unlikely to share a host.
  for (std::size_t i = 1; i + 1 < spare.size(); ++i) {
    if (i == spare.size() / 2) continue;
    const std::shared_ptr<Entry>& entry = spare[i];
    const std::uint64_t calls = entry->link->calls();
    if (std::exchange(entry->calls_seen, calls) != calls || entry->link->open_calls() != 0) {
      review_links_later();
      continue;
    }
    entry->retiring = true;
    if (!retirements_) retirements_.emplace(setup_.executor);
    retirements_->spawn(retire(shared_from_this(), entry, entry->link, entry->link->tell(Retire{})));
  }
}

Async<> LinkTable::retire(std::shared_ptr<LinkTable> self, std::shared_ptr<Entry> entry, std::shared_ptr<Link> link,
                          Future<Reply> refusal) {
  co_await attempt(refusal.get());
  if (self->closed_ || entry->link != link) co_return;
  // A call that the other end has open may end soon, but any other reason lasts.
  entry->needed = entry->needed || link->calls() == entry->calls_seen + 1;
  entry->retiring = false;
  self->send_waiting(*entry);
  self->review_links_later();
}

Async<Reply> LinkTable::serve_retire(Entry& entry) {
  const std::size_t own_calls = entry.retiring ? 1 : 0;
  if (policy_.retires_links() && entry.link && !entry.needed && entry.link->open_calls() == own_calls) {
    entry.retiring = false;
    std::exchange(entry.link, nullptr)->close(Error(Code::cancelled, "the link was retired"));
    dial_if_needed(entry.member);
  }
  return refuse_to_retire();  // a closed link sends no answer
}

/// Whether the link has ended as this end asked.
bool LinkTable::forget_if_retired(Entry& entry, const Error& cause) {
  if (!entry.retiring || cause.code() != Code::cancelled) return false;
  entry.retiring = false;
  entry.link.reset();
  dial_if_needed(entry.member);
  return true;
}

}  // namespace coterie::detail
