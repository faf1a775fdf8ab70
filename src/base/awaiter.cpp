#include <coterie/base/awaiter.hpp>

#include <atomic>
#include <optional>

#include "base/strand.hpp"

namespace coterie::detail {
namespace {

using OnStop = std::stop_callback<std::function<void()>>;

/// One call of `spawn_with_callback`. Calls `done` exactly once, even if the loop destroys the call before or while it
/// runs.
class SpawnedCall {
 public:
  explicit SpawnedCall(std::function<void(std::exception_ptr)> done) : done_(std::move(done)) {}
  SpawnedCall(const SpawnedCall&) = delete;
  SpawnedCall& operator=(const SpawnedCall&) = delete;
  ~SpawnedCall() {
    if (done_) end(std::make_exception_ptr(Error(Code::cancelled, "the runtime was destroyed during the wait")));
  }

  /// Must be called on `strand`.
  static void begin(const std::shared_ptr<SpawnedCall>& self, const Strand& strand, Async<> body,
                    const std::stop_token& stop) {
    if (stop.stop_requested()) {
      return self->end(std::make_exception_ptr(Error(Code::cancelled, "the wait was cancelled")));
    }
    Scope& scope = self->scope_.emplace(strand.executor());
    scope.spawn(run(self, std::move(body)));
    self->on_stop_.emplace(stop, [&scope] { scope.cancel(); });
  }

 private:
  static Async<> run(std::shared_ptr<SpawnedCall> self, Async<> body) {
    std::exception_ptr thrown;
    try {
      co_await std::move(body);
    } catch (...) {
      thrown = translate(std::current_exception());
    }
    self->end(std::move(thrown));
  }

  void end(std::exception_ptr thrown) noexcept {
    try {
      std::exchange(done_, nullptr)(std::move(thrown));
    } catch (...) {  // NOLINT(bugprone-empty-catch): `done_` threw, so there is nobody left to tell.
    }
  }

  std::function<void(std::exception_ptr)> done_;
  std::optional<Scope> scope_;
  std::optional<OnStop> on_stop_;
};

void start_on(const std::shared_ptr<Strand>& strand, Async<> body, std::stop_token stop,
              std::function<void(std::exception_ptr)> done) {
  strand->post([call = std::make_shared<SpawnedCall>(std::move(done)), strand, body = std::move(body),
                stop = std::move(stop)]() mutable { SpawnedCall::begin(call, *strand, std::move(body), stop); });
}

}  // namespace

void spawn_with_callback(const asio::any_io_executor& executor, Async<> body, std::stop_token stop,
                         std::function<void(std::exception_ptr)> done) {
  start_on(std::make_shared<Strand>(executor), std::move(body), std::move(stop), std::move(done));
}

struct ErasedAwaiter::State {
  State(const asio::any_io_executor& executor, Async<> work, Resume back, const std::stop_token& token)
      : strand(std::make_shared<Strand>(executor)),
        body(std::move(work)),
        resume(std::move(back)),
        on_stop(token, [this] { stop.request_stop(); }) {}

  /// Unlike an executor, a `Strand` may outlive the runtime.
  const std::shared_ptr<Strand> strand;
  Async<> body;
  Resume resume;
  std::exception_ptr thrown;
  /// Cleared by the first of two events: the body's end, which then resumes the coroutine, or the awaiter's
  /// destruction.
  std::atomic<bool> suspended{false};
  std::stop_source stop;
  OnStop on_stop;
};

ErasedAwaiter::ErasedAwaiter(const asio::any_io_executor& executor, Async<> body, Resume resume, std::stop_token stop) {
  if (!resume) throw Error(Code::invalid_argument, "an awaiter needs a function that resumes its coroutine");
  state_ = std::make_shared<State>(executor, std::move(body), std::move(resume), stop);
}

ErasedAwaiter::~ErasedAwaiter() {
  if (state_ && state_->suspended.exchange(false)) state_->stop.request_stop();
}

void ErasedAwaiter::suspend(std::coroutine_handle<> waiter) {
  // The coroutine may resume elsewhere, and destroy this object, before the call below returns.
  const std::shared_ptr<State> state = state_;
  if (!state || !state->body.valid()) throw Error(Code::failed_precondition, "an awaiter can be awaited only once");
  state->suspended = true;
  start_on(state->strand, std::move(state->body), state->stop.get_token(), [state, waiter](std::exception_ptr thrown) {
    state->thrown = std::move(thrown);
    if (state->suspended.exchange(false)) state->resume(waiter);
  });
}

void ErasedAwaiter::check() {
  if (state_->thrown) std::rethrow_exception(std::exchange(state_->thrown, nullptr));
}

}  // namespace coterie::detail
