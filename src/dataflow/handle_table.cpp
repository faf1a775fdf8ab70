#include "dataflow/handle_table.hpp"

#include <fmt/format.h>

namespace coterie::detail {

void HandleTable::name(Id id, Slot* slot) {
  if (slot->named || !names_.insert(id, slot))
    throw Error(Code::data_loss, fmt::format("{} cannot name a new result", id));
  hold(slot)->named = true;
  backlog_bytes_ -= carried_bytes(slot->outcome.tensor);
}

Slot* HandleTable::use(Id id) {
  if (Slot** found = names_.find(id)) return hold(*found);
  if (refusal) return failed(refusal);
  return failed(make_failure(Error(Code::not_found, fmt::format("this context has no handle {} here", id))));
}

Slot* HandleTable::failed(FailurePtr failure) {
  Slot* slot = pool_.make();
  fill(*slot, {.failure = std::move(failure)});
  return slot;
}

void HandleTable::uncount(const Slot& slot) noexcept {
  bytes_ -= carried_bytes(slot.outcome.tensor);
  if (!slot.named) backlog_bytes_ -= carried_bytes(slot.outcome.tensor);
}

void HandleTable::drop(Slot* slot) noexcept {
  if (--slot->references != 0) return;
  uncount(*slot);
  pool_.destroy(slot);
}

void HandleTable::unname(Slot* slot) noexcept {
  slot->named = false;
  backlog_bytes_ += carried_bytes(slot->outcome.tensor);
  drop(slot);
}

bool HandleTable::release(Id id) {
  Slot* slot = names_.take(id);
  if (slot != nullptr) unname(slot);
  return slot != nullptr;
}

void HandleTable::release_all() noexcept {
  std::exchange(names_, {}).for_each([this](Id, Slot* slot) { unname(slot); });
}

void HandleTable::fill(Slot& slot, Outcome outcome) noexcept {
  slot.outcome = std::move(outcome);
  slot.ready = true;
  bytes_ += carried_bytes(slot.outcome.tensor);
  if (!slot.named) backlog_bytes_ += carried_bytes(slot.outcome.tensor);
}

Tensor HandleTable::take(Slot& slot) {
  if (slot.references != 1) return slot.outcome.tensor;
  uncount(slot);
  return std::move(slot.outcome.tensor);
}

}  // namespace coterie::detail
