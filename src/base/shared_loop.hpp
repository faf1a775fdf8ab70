#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "base/baton.hpp"
#include "base/own_loop.hpp"

namespace coterie::detail {

/// A worker's loop, which one idle compute thread, the *guest*, may run in place of the thread that made it, the
/// *owner*. A brief kernel then runs on the thread that read its call, and no thread is woken. If the guest stays away
/// for a millisecond or two, because the kernel was not brief after all, the owner takes the loop back.
class SharedLoop : public std::enable_shared_from_this<SharedLoop> {
 public:
  /// `sync_wait` on such a loop.
  static void run(Async<> body);
  /// The one that this thread is running, or null.
  static SharedLoop* current() noexcept;

  explicit SharedLoop(OwnLoop& loop);

  /// On the loop: has the owner call `notify` whenever it takes the loop back.
  void on_taken_back(std::function<void()> notify) { on_taken_back_ = std::move(notify); }

  /// Runs the loop as its guest, until `interrupt`, or only briefly if `has_work`. False once the loop has stopped.
  bool visit(const std::function<bool()>& has_work);
  /// Ends a `visit`, from any thread. Make its `has_work` true first.
  void interrupt();
  /// For a guest that will not be back in a moment.
  void hand_back() { baton_->summon(); }

 private:
  bool on_owner() const noexcept { return std::this_thread::get_id() == owner_; }
  void run_once(const std::function<void()>& first) noexcept;
  void post(Task task);

  /// Valid for the holder of `baton_`, which the owner holds for good before it destroys the loop.
  OwnLoop& loop_;

  const std::shared_ptr<Baton> baton_ = std::make_shared<Baton>();
  const std::thread::id owner_ = std::this_thread::get_id();
  std::function<void()> on_taken_back_;
  /// For `post`, which may be called under the lock of `Loop::unless_ended`.
  std::mutex mutex_;
  bool ended_ = false;
};

}  // namespace coterie::detail
