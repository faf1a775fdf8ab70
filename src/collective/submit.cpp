#include "collective/submit.hpp"

namespace coterie::detail {
namespace {

void start_on_strand(const GroupState& state, CollectiveSpec&& spec, Operands&& operands, Promise<Finished>&& promise) {
  if (const auto engine = state.shared->engine.lock()) {
    engine->start(state.step, std::move(spec), std::move(operands), std::move(promise));
    engine->flush();
  } else {
    promise.fail(state.shared->ended.value_or(loop_has_ended()));
  }
}

}  // namespace

void refuse_empty_group() {
  throw Error(Code::failed_precondition, "the group is empty: get one from Session::group or Call::group");
}

Finishing submit(const std::shared_ptr<GroupState>& state, CollectiveSpec&& spec, Operands&& operands) {
  GroupShared& shared = *checked_group(state).shared;
  Finishing finished;
  const auto start = [&] { start_on_strand(*state, std::move(spec), std::move(operands), finished.promise()); };
  // A call whose rounds are sent has its number, so it goes before whatever was posted meanwhile.
  if ((operands.rounds_sent || shared.posted.load() == 0) && shared.strand->try_run_here(start)) return finished;

  operands.keep();
  ++shared.posted;
  shared.strand->post(
      [state, spec = std::move(spec), operands = std::move(operands), promise = finished.promise()]() mutable {
        --state->shared->posted;
        start_on_strand(*state, std::move(spec), std::move(operands), std::move(promise));
      });
  return finished;
}

Async<> suspend_for(const std::shared_ptr<GroupShared>& shared, const Finishing& finished) {
  return finished.wait([&] {
    shared->strand->post([shared, promise = finished.promise()] {
      if (const auto engine = shared->engine.lock()) engine->cancel(promise);
    });
  });
}

}  // namespace coterie::detail
