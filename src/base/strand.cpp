#include "base/strand.hpp"

#include "base/own_loop.hpp"

namespace coterie::detail {
namespace {

/// One `Strand::run`. The scope exists only while the coroutine does, and is touched only on the strand.
struct Visit {
  std::function<Async<>()> make;
  std::weak_ptr<Scope> scope;
};

Async<> pay_visit(std::shared_ptr<Visit> visit, std::shared_ptr<Scope> /*kept*/, Promise<> ended) {
  std::exception_ptr thrown;
  try {
    co_await visit->make();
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
  auto seat = std::make_shared<Seat>();
  seat->executor = loop_->serialised(executor);
  seat_ = seat.get();
  own_loop_ = OwnLoop::behind(seat->executor);
  if (!loop_->unless_ended([&](auto& owned) { place_ = owned.insert(owned.end(), std::move(seat)); })) {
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

bool Strand::push(Task task) {
  if (!running_here()) return loop_->unless_ended([&](auto&) { own_loop_->push(std::move(task)); });
  own_loop_->push(std::move(task));
  return true;
}

void Strand::push_internal(Task task) { own_loop_->push_internal(std::move(task)); }

void Strand::keep(std::shared_ptr<LoopOwned> object) {
  loop_->unless_ended([&](auto&) { seat_->object.swap(object); });
}

Async<> Strand::run_erased(std::shared_ptr<Strand> self, std::function<Async<>()> make) {
  const auto visit = std::make_shared<Visit>(Visit{std::move(make), {}});
  const Future<> ended;
  self->post([self, visit, promise = ended.promise()] {
    const auto scope = std::make_shared<Scope>(self->executor());
    visit->scope = scope;
    scope->spawn(pay_visit(visit, scope, promise));
  });
  std::function<void()> pass_on = [self, visit] {
    self->post([visit] {
      if (const auto scope = visit->scope.lock()) scope->cancel();
    });
  };
  co_await ended.get(std::move(pass_on));
}

}  // namespace coterie::detail
