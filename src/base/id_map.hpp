#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace coterie::detail {

/// A hash map from non-zero ids, for hot paths: open addressing, and no allocation for each entry. Inserting or taking
/// moves other entries.
template <class T>
class IdMap {
 public:
  std::size_t size() const noexcept { return size_; }

  T* find(std::uint64_t id) noexcept {
    if (size_ == 0 || id == 0) return nullptr;
    Entry& entry = entries_[slot_of(id)];
    return entry.id == id ? &entry.value : nullptr;
  }

  /// Returns false, with nothing changed, if the id is zero or taken.
  bool insert(std::uint64_t id, T value) {
    if (2 * (size_ + 1) > entries_.size()) resize(entries_.empty() ? smallest : 2 * entries_.size());
    Entry& entry = entries_[slot_of(id)];
    if (entry.id == id) return false;
    entry = {id, std::move(value)};
    ++size_;
    return true;
  }

  /// Removes the entry and returns its value; `T{}` if there is none.
  T take(std::uint64_t id) {
    if (size_ == 0 || id == 0) return T{};
    std::size_t hole = slot_of(id);
    if (entries_[hole].id != id) return T{};
    T taken = std::move(entries_[hole].value);
    // Backward-shift deletion: later entries move into the hole, unless that would put them before their `home_slot`.
    for (std::size_t next = (hole + 1) & mask(); entries_[next].id != 0; next = (next + 1) & mask()) {
      if (((next - home_slot(entries_[next].id)) & mask()) < ((next - hole) & mask())) continue;
      entries_[hole] = std::move(entries_[next]);
      hole = next;
    }
    entries_[hole] = {};
    if (--size_ * 16 < entries_.size() && entries_.size() > never_shrunk) resize(entries_.size() / 4);
    return taken;
  }

  /// Calls `f(id, value)` for each entry. `f` must not change the map.
  template <class F>
  void for_each(F f) const {
    for (const Entry& entry : entries_) {
      if (entry.id != 0) f(entry.id, entry.value);
    }
  }

 private:
  static constexpr std::size_t smallest = 16;
  static constexpr std::size_t never_shrunk = 2048;

  struct Entry {
    std::uint64_t id = 0;
    T value{};
  };

  std::size_t mask() const noexcept { return entries_.size() - 1; }
  std::size_t home_slot(std::uint64_t id) const noexcept {
    return (id * 0x9e3779b97f4a7c15U) >> (64 - std::countr_zero(entries_.size()));
  }
  /// The slot that holds `id`, or else the free slot where `id` would go.
  std::size_t slot_of(std::uint64_t id) const noexcept {
    std::size_t slot = home_slot(id);
    while (entries_[slot].id != id && entries_[slot].id != 0) slot = (slot + 1) & mask();
    return slot;
  }
  void resize(std::size_t slots) {
    for (Entry& entry : std::exchange(entries_, std::vector<Entry>(slots))) {
      if (entry.id != 0) entries_[slot_of(entry.id)] = std::move(entry);
    }
  }

  std::vector<Entry> entries_;
  std::size_t size_ = 0;
};

}  // namespace coterie::detail
