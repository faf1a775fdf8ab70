#pragma once

#include "base/condition.hpp"

namespace coterie::detail {

/// A one-shot event for any number of waiters. Use it on one strand only.
class Latch {
 public:
  bool is_open() const noexcept { return open_; }

  void open() {
    open_ = true;
    opened_.notify();
  }

  Async<> wait() {
    Async<> waiting = opened_.wait();
    if (open_) opened_.notify();
    return waiting;
  }

 private:
  bool open_ = false;
  Condition opened_;
};

}  // namespace coterie::detail
