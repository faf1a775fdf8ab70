#pragma once

#include <functional>
#include <utility>

namespace coterie::detail {

/// Calls `f` when the scope ends: also by an exception, or by the destruction of a suspended coroutine.
class OnExit {
 public:
  explicit OnExit(std::function<void()> f) : f_(std::move(f)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { f_(); }

 private:
  std::function<void()> f_;
};

}  // namespace coterie::detail
