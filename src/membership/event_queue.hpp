#pragma once

#include <coterie/base/promise.hpp>
#include <coterie/cluster/event.hpp>

#include <cstddef>
#include <deque>
#include <utility>

#include "base/sweeps.hpp"

namespace coterie::detail {

/// Gives each event to one waiter, in order. Of those that nobody asks for it keeps the latest. On the strand.
class EventQueue {
 public:
  void push(Event event) {
    if (events_.size() == most) events_.pop_front();
    events_.push_back(std::move(event));
    match();
  }

  void pop(Promise<Event> waiter) {
    if (sweeps_.due(waiters_.size()))
      std::erase_if(waiters_, [](const Promise<Event>& earlier) { return !earlier.wanted(); });
    waiters_.push_back(std::move(waiter));
    match();
  }

  void fail(const Error& error) {
    for (const Promise<Event>& waiter : std::exchange(waiters_, {})) waiter.fail(error);
  }

 private:
  static constexpr std::size_t most = 4096;

  void match() {
    for (; !events_.empty() && !waiters_.empty(); waiters_.pop_front()) {
      if (waiters_.front().offer(events_.front())) events_.pop_front();
    }
  }

  std::deque<Event> events_;
  std::deque<Promise<Event>> waiters_;
  Sweeps sweeps_;
};

}  // namespace coterie::detail
