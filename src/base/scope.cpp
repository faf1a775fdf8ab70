#include <coterie/base/scope.hpp>

#include <coterie/base/async.hpp>
#include <coterie/base/promise.hpp>

#include <list>
#include <mutex>
#include <vector>

#include "base/checked_mutex.hpp"

namespace coterie {
namespace detail {

class Children : public std::enable_shared_from_this<Children> {
 public:
  explicit Children(const asio::any_io_executor& executor)
      : loop_(Loop::of(executor)), strand_(loop_->serialised(executor)) {}

  void spawn(Async<> body) {
    {
      const std::lock_guard lock(mutex_);
      ++running_;
    }
    // The start is posted, because co_spawn alone may start the child inside this call.
    asio::post(strand_, [self = shared_from_this(), body = std::move(body)]() mutable {
      auto child = std::make_shared<Child>();
      auto on_ended = [self, child](const std::exception_ptr&) { self->on_ended(); };
      asio::co_spawn(self->strand_, supervise(self, std::move(body), child),
                     asio::bind_cancellation_slot(child->signal.slot(), std::move(on_ended)));
    });
  }

  void cancel() {
    {
      const std::lock_guard lock(mutex_);
      if (std::exchange(cancelled_, true) || running_ == 0) return;
    }
    post([self = shared_from_this()] {
      // Iterate over a copy, in case a signal makes its child end on the spot.
      for (const auto& child : ChildList(self->started_)) child->cancel();
    });
  }

  static Async<> join(std::shared_ptr<Children> self) {
    const Future<> ended;
    {
      const std::lock_guard lock(self->mutex_);
      self->joiners_.push_back(ended.promise());
    }
    self->wake_joiners_if_idle();
    // A parent that was cancelled before it got here must wait for its children too.
    const asio::cancellation_state state = co_await asio::this_coro::cancellation_state;
    if (state.cancelled() != asio::cancellation_type::none) self->cancel();
    const bool throws = co_await asio::this_coro::throw_if_cancelled();
    co_await asio::this_coro::throw_if_cancelled(false);
    std::function<void()> cancel_children = [children = self.get()] { children->cancel(); };
    co_await ended.get(std::move(cancel_children));
    co_await asio::this_coro::throw_if_cancelled(throws);

    const std::lock_guard lock(self->mutex_);
    if (self->first_thrown_) std::rethrow_exception(self->first_thrown_);
    if (self->cut_short_ && state.cancelled() != asio::cancellation_type::none) {
      throw Error(Code::cancelled, "the wait was cancelled");
    }
  }

 private:
  struct Child {
    void cancel() {
      if (!ended) signal.emit(asio::cancellation_type::terminal);
    }

    asio::cancellation_signal signal;
    bool ended = false;
  };
  using ChildList = std::list<std::shared_ptr<Child>>;

  static Async<> supervise(std::shared_ptr<Children> self, Async<> body, std::shared_ptr<Child> child) {
    // Only a child that has started is ever signalled.
    const auto place = self->started_.insert(self->started_.end(), child);
    // `cancel` signals the children that started before it, so a late child needs only its own signal. The signal is
    // posted so that `body` runs up to its first wait.
    if (self->cancelled()) self->post([child] { child->cancel(); });
    try {
      co_await std::move(body);
    } catch (...) {
      self->on_thrown(translate(std::current_exception()));
    }
    child->ended = true;
    self->started_.erase(place);
    co_await asio::this_coro::throw_if_cancelled(false);
  }

  bool cancelled() {
    const std::lock_guard lock(mutex_);
    return cancelled_;
  }

  template <class Handler>
  void post(Handler handler) {
    loop_->unless_ended([&](auto&) { asio::post(strand_, std::move(handler)); });
  }

  void on_thrown(std::exception_ptr thrown) {
    const bool was_cancelled = to_error(thrown).code() == Code::cancelled;
    {
      const std::lock_guard lock(mutex_);
      if (cancelled_ && was_cancelled) {
        cut_short_ = true;
      } else if (!first_thrown_) {
        first_thrown_ = std::move(thrown);
      }
    }
    cancel();
  }

  void on_ended() {
    {
      const std::lock_guard lock(mutex_);
      --running_;
    }
    wake_joiners_if_idle();
  }

  void wake_joiners_if_idle() {
    std::vector<Promise<>> joiners;
    {
      const std::lock_guard lock(mutex_);
      if (running_ == 0) joiners.swap(joiners_);
    }
    for (const Promise<>& joiner : joiners) joiner.set();
  }

  const std::shared_ptr<Loop> loop_;
  const asio::any_io_executor strand_;
  ChildList started_;  // used only on `strand_`

  CheckedMutex mutex_;
  std::size_t running_ = 0;
  bool cancelled_ = false;
  bool cut_short_ = false;
  std::exception_ptr first_thrown_;
  std::vector<Promise<>> joiners_;
};

}  // namespace detail

Scope::Scope(const asio::any_io_executor& executor) : children_(std::make_shared<detail::Children>(executor)) {}

Scope::~Scope() { children_->cancel(); }

void Scope::spawn(Async<> child) {
  if (!child.valid()) throw Error(Code::invalid_argument, "the coroutine is empty, or has been moved from");
  children_->spawn(std::move(child));
}

void Scope::cancel() { children_->cancel(); }

Async<> Scope::join() { return detail::Children::join(children_); }

}  // namespace coterie
