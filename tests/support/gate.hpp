#pragma once

#include <coterie/kernel/registry.hpp>

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

/// Holds kernels on their compute threads until the test opens it, or their context ends.
class Gate {
 public:
  /// `ops`, and `Hold`, which gives back its input once it is let through.
  coterie::Registry added_to(coterie::Registry ops = coterie::Registry::standard()) const {
    ops.add("Hold", [state = state_](coterie::Call& call, coterie::Tensor x) {
      ++state->entered;
      while (!state->open && !call.stop_requested()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      ++state->left;
      return x;
    });
    return ops;
  }

  void open() const { state_->open = true; }
  int entered() const { return state_->entered; }
  int left() const { return state_->left; }

 private:
  struct State {
    std::atomic<bool> open{false};
    std::atomic<int> entered{0};
    std::atomic<int> left{0};
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};
