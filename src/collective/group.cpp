#include <coterie/collective/group.hpp>

#include "collective/circle.hpp"

namespace coterie {
namespace {

using detail::Circle;
using detail::Fellowship;
using detail::GroupState;
using detail::Intent;
using Finishing = detail::Promise<Circle::Finished>;

const GroupState& checked_group(const std::shared_ptr<GroupState>& state) {
  if (!state) throw Error(Code::failed_precondition, "the group is empty: get one from Session::group");
  return *state;
}

void start_on_strand(Fellowship& fellowship, StepId step, Intent intent, Tensor tensor, Finishing promise) {
  if (const auto circle = fellowship.circle.lock()) {
    circle->start(step, std::move(intent), std::move(tensor), std::move(promise));
  } else {
    promise.fail(fellowship.ended.value_or(detail::loop_has_ended()));
  }
}

template <class T>
Async<T> await_collective(std::shared_ptr<Fellowship> fellowship, detail::Future<Circle::Finished> finished) {
  // A group of one waits for nobody, and must still let the loop run.
  if (fellowship->tasks.size() == 1 || !finished.ready_soon()) {
    std::function<void()> cancel = [&] {
      fellowship->strand->post([fellowship, promise = finished.promise()] {
        if (const auto circle = fellowship->circle.lock()) circle->cancel(promise);
      });
    };
    co_await finished.wait(std::move(cancel));
  }
  Circle::Finished result = finished.take();
  fellowship->joiners_waiting.store(result.joiners, std::memory_order_relaxed);
  if constexpr (!std::is_void_v<T>) co_return std::move(result.tensor);
}

template <class T = Tensor>
Async<T> begin_collective(const std::shared_ptr<GroupState>& state, Intent intent, Tensor tensor) {
  const auto& [fellowship, step] = checked_group(state);
  if (tensor.on_device()) tensor = tensor.to_host();
  intent.has_tensor = static_cast<bool>(tensor);
  intent.dtype = tensor.dtype();
  intent.shape = tensor.shape();
  detail::Future<Circle::Finished> finished;
  if (fellowship->strand->running_here() && fellowship->posted.load() == 0) {
    start_on_strand(*fellowship, step, std::move(intent), std::move(tensor), finished.promise());
  } else {
    ++fellowship->posted;
    fellowship->strand->post(
        [state, intent = std::move(intent), tensor = std::move(tensor), promise = finished.promise()]() mutable {
          --state->fellowship->posted;
          start_on_strand(*state->fellowship, state->step, std::move(intent), std::move(tensor), std::move(promise));
        });
  }
  return await_collective<T>(fellowship, std::move(finished));
}

}  // namespace

Async<Tensor> Group::all_reduce(Tensor tensor, Reduce reduce) const {
  return begin_collective(state_, {Intent::Kind::all_reduce, static_cast<std::uint8_t>(reduce)}, std::move(tensor));
}

Async<Tensor> Group::broadcast(Tensor tensor, int root) const {
  return begin_collective(state_, {.kind = Intent::Kind::broadcast, .root = root}, std::move(tensor));
}

Async<Tensor> Group::all_gather(Tensor tensor) const {
  return begin_collective(state_, {Intent::Kind::all_gather}, std::move(tensor));
}

Async<Tensor> Group::reduce_scatter(Tensor tensor, Reduce reduce) const {
  return begin_collective(state_, {Intent::Kind::reduce_scatter, static_cast<std::uint8_t>(reduce)}, std::move(tensor));
}

Async<Tensor> Group::all_to_all(Tensor tensor) const {
  return begin_collective(state_, {Intent::Kind::all_to_all}, std::move(tensor));
}

Async<> Group::barrier() const { return begin_collective<void>(state_, {}, {}); }

Group Group::in_step(StepId step) const {
  return Group(std::make_shared<GroupState>(GroupState{checked_group(state_).fellowship, detail::marked(step)}));
}

int Group::rank() const { return static_cast<int>(checked_group(state_).fellowship->rank); }

int Group::size() const { return static_cast<int>(checked_group(state_).fellowship->tasks.size()); }

std::vector<DeviceName> Group::members() const { return checked_group(state_).fellowship->tasks; }

std::string Group::name() const { return checked_group(state_).fellowship->name; }

std::uint64_t Group::generation() const { return checked_group(state_).fellowship->generation; }

bool Group::joiners_waiting() const { return checked_group(state_).fellowship->joiners_waiting; }

}  // namespace coterie
