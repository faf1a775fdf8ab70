#include "base/shared_loop.hpp"

#include <coterie/base/async.hpp>

namespace coterie::detail {
namespace {

thread_local SharedLoop* running_shared_loop = nullptr;

}  // namespace

SharedLoop::SharedLoop(OwnLoop& loop) : loop_(loop) { loop.share_by(baton_); }

SharedLoop* SharedLoop::current() noexcept {
  SharedLoop* shared = running_shared_loop;
  return shared != nullptr && OwnLoop::current() == &shared->loop_ ? shared : nullptr;
}

void SharedLoop::run(Async<> body) {
  std::exception_ptr thrown;
  {
    std::shared_ptr<SharedLoop> self;  // outlives the loop's tasks
    OwnLoop loop;
    self = std::make_shared<SharedLoop>(loop);
    Baton& baton = *self->baton_;
    baton.try_take();
    asio::co_spawn(asio::any_io_executor(OwnLoop::Executor(loop)), std::move(body),
                   [&](const std::exception_ptr& error) {
                     thrown = error;
                     loop.stop();
                     baton.close();
                   });
    const std::function<void()> first = [&] {
      if (self->on_taken_back_) self->on_taken_back_();
      if (baton.wanted()) loop.pause();  // an earlier guest may have run the task that asks for it
    };
    for (self->run_once(first); !loop.stopped(); self->run_once(first)) {
      baton.put_down(!baton.wanted());
      baton.take_when_idle();
    }
    const std::lock_guard lock(self->mutex_);
    self->ended_ = true;
  }
  if (thrown) std::rethrow_exception(translate(thrown));
}

void SharedLoop::run_once(const std::function<void()>& first) noexcept {
  SharedLoop* const outer = std::exchange(running_shared_loop, this);
  try {
    if (!loop_.stopped()) loop_.run(first);
  } catch (...) {  // NOLINT(bugprone-empty-catch): as on a `Runtime`, the other handlers go on.
  }
  running_shared_loop = outer;
}

void SharedLoop::post(Task task) {
  const std::lock_guard lock(mutex_);
  if (!ended_) loop_.push(std::move(task));
}

bool SharedLoop::visit(const std::function<bool()>& has_work) {
  if (!baton_->try_take()) {
    baton_->join_queue();
    post(Task([this] {
      if (on_owner() && baton_->wanted()) loop_.pause();
    }));
    if (!baton_->take_unless_closed()) return false;
  }
  const auto first = [&] {
    if (has_work()) loop_.push(Task([this] { interrupt(); }));
  };
  run_once(std::cref(first));
  const bool stopped = loop_.stopped();
  baton_->put_down(false);
  return !stopped;
}

void SharedLoop::interrupt() {
  if (current() != this) return post(Task([this] { interrupt(); }));
  if (!on_owner()) loop_.pause();
}

}  // namespace coterie::detail
