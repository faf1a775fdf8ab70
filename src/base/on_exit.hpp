#pragma once

#include <utility>

namespace coterie::detail {

/// Calls `f` when the scope ends: also by an exception, or by the destruction of a suspended coroutine.
template <class F>
class OnExit {
 public:
  explicit OnExit(F f) : f_(std::move(f)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { f_(); }

 private:
  F f_;
};

}  // namespace coterie::detail
