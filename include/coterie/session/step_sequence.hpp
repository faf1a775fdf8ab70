#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/cluster/step_id.hpp>

#include <cstdint>
#include <memory>

namespace coterie {

namespace detail {
struct SessionState;
}

/// Gives every task the same run of step ids, with no message for each step. All sequences of one key on one task are
/// the same sequence. Cheap to copy, and usable from any thread.
class StepSequence {
 public:
  StepSequence() = default;

  /// Every task calls it, in any order. Once all that are not lost have, the leader draws a new random id, and all get
  /// it. If it fails or is cancelled, this task keeps the id that it had; the error names the leader.
  Async<> refresh() const;
  /// For one task alone: copies the leader's present id. Throws `failed_precondition` if the leader has none.
  Async<> catch_up() const;
  /// The present id, the same until it is retired. Throws `failed_precondition` before a refresh.
  StepId next() const;
  /// Ends that step on this task. If it is the present one, the sequence moves on by one, wrapping at 2^57; if not,
  /// the sequence is out of step, and `next` throws until a refresh.
  void retire(StepId step) const;

  /// The key given to `Session::step_sequence`.
  std::uint64_t key() const noexcept { return key_; }
  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  friend class Session;

  std::shared_ptr<detail::SessionState> state_;
  std::uint64_t key_ = 0;
};

}  // namespace coterie
