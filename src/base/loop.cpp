#include <coterie/base/loop.hpp>

#include <typeinfo>

#include "base/compute_strand.hpp"
#include "base/own_loop.hpp"

namespace coterie::detail {
namespace {

class LoopService final : public asio::execution_context::service {
 public:
  using key_type = LoopService;                  // NOLINT(readability-identifier-naming): Asio's name
  static inline asio::execution_context::id id;  // Asio tells services apart by this object's address.

  explicit LoopService(asio::execution_context& context) : service(context) {}

  const std::shared_ptr<Loop>& loop() const noexcept { return loop_; }

 private:
  void shutdown() override { loop_->end(); }

  std::shared_ptr<Loop> loop_ = std::make_shared<Loop>();
};

}  // namespace

std::shared_ptr<Loop> Loop::of(asio::execution_context& context) {
  if (const OwnLoop* own = OwnLoop::current(); own != nullptr && &own->context() == &context) return own->loop();
  return asio::use_service<LoopService>(context).loop();
}

std::shared_ptr<Loop> Loop::of(const asio::any_io_executor& executor) {
  if (!executor) throw Error(Code::invalid_argument, "the executor is empty");
  return of(asio::query(executor, asio::execution::context));
}

asio::any_io_executor Loop::serialised(const asio::any_io_executor& executor) const {
  const std::type_info& type = executor.target_type();
  if (one_thread_ || type == typeid(asio::strand<asio::any_io_executor>) ||
      type == typeid(asio::strand<asio::io_context::executor_type>) || type == typeid(ComputeStrand)) {
    return executor;
  }
  return asio::make_strand(executor);
}

void Loop::end() noexcept {
  Owned leaving;
  {
    const std::lock_guard lock(mutex_);
    ended_ = true;
    leaving.swap(owned_);
  }
  // `suspended_` needs no lock here: with `ended_` set, `unless_ended` lets nobody else reach it.
  for (Suspended* coroutine = suspended_.front(); coroutine != nullptr; coroutine = coroutine->hook.next)
    coroutine->abandon();
  for (const auto& object : leaving) object->abandon();
  while (Suspended* coroutine = suspended_.front()) {
    suspended_.erase(coroutine);
    coroutine->destroy();
  }
}

Error loop_has_ended() {
  return {Code::failed_precondition,
          "the loop that it was started on has ended, as sync_wait's does when it returns; to keep a context or a "
          "server between blocking calls, start it with coterie::Runtime"};
}

}  // namespace coterie::detail
