#include "base/strand.hpp"

#include "base/baton.hpp"
#include "base/on_exit.hpp"
#include "base/own_loop.hpp"

namespace coterie::detail {
namespace {

/// The state of one `Strand::run`. `scope` lives as long as the coroutine, and is touched only on the strand.
struct RunState {
  std::function<Async<>()> make;
  std::weak_ptr<Scope> scope;
};

Async<> run_and_report(std::shared_ptr<RunState> run, std::shared_ptr<Scope> /*kept*/, Promise<> ended) {
  std::exception_ptr thrown;
  try {
    co_await run->make();
  } catch (...) {
    thrown = translate(std::current_exception());
  }
  if (thrown) {
    ended.fail(std::move(thrown));
  } else {
    ended.set();
  }
}

}  // namespace

Strand::Strand(const asio::any_io_executor& executor) : loop_(Loop::of(executor)) {
  auto state = std::make_shared<State>();
  state->executor = loop_->serialised(executor);
  state_ = state.get();
  own_loop_ = OwnLoop::behind(state->executor);
  if (own_loop_ != nullptr) baton_ = own_loop_->baton();
  if (!loop_->unless_ended([&](auto& owned) { place_ = owned.insert(owned.end(), std::move(state)); })) {
    throw loop_has_ended();
  }
}

Strand::~Strand() {
  loop_->unless_ended([this](auto& owned) { owned.erase(place_); });
}

bool Strand::running_here() const noexcept {
  const OwnLoop* running = OwnLoop::current();
  return running != nullptr && running == own_loop_ && running->loop() == loop_;
}

/// The I/O thread holds the baton for good before the loop is destroyed, so whoever gets it may use `own_loop_`.
bool Strand::borrow_loop(const std::function<void()>& f) {
  if (!baton_ || !baton_->held_here_last() || !baton_->try_take()) return false;
  // What `f` queues is left for the drive that is likely to follow.
  const OnExit give_back([this] { baton_->give_back(own_loop_->has_remote_tasks()); });
  if (own_loop_->stopped()) return false;
  const OwnLoop::Running running(*own_loop_);
  f();
  return true;
}

bool Strand::push(Task task) {
  if (!running_here()) return loop_->unless_ended([&](auto&) { own_loop_->push(std::move(task)); });
  own_loop_->push(std::move(task));
  return true;
}

void Strand::push_internal(Task task) { own_loop_->push_internal(std::move(task)); }

void Strand::keep(std::shared_ptr<LoopOwned> object) {
  loop_->unless_ended([&](auto&) { state_->object.swap(object); });
}

Async<> Strand::run_erased(std::shared_ptr<Strand> self, std::function<Async<>()> make) {
  const auto run = std::make_shared<RunState>(RunState{std::move(make), {}});
  const Future<> ended;
  self->post([self, run, promise = ended.promise()] {
    const auto scope = std::make_shared<Scope>(self->executor());
    run->scope = scope;
    scope->spawn(run_and_report(run, scope, promise));
  });
  std::function<void()> forward_cancel = [self, run] {
    self->post([run] {
      if (const auto scope = run->scope.lock()) scope->cancel();
    });
  };
  co_await ended.get(std::move(forward_cancel));
}

}  // namespace coterie::detail
