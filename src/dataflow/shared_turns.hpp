#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "base/strand.hpp"

namespace coterie::detail {

/// Lets the contexts of one server take turns at what has `Lifetime::server`. Used on the server's strand.
class SharedTurns : public std::enable_shared_from_this<SharedTurns> {
 public:
  /// The turn lasts until its last copy is dropped, on any thread. So a kernel that outlives its context keeps it.
  using Turn = std::shared_ptr<void>;

  /// Null if another has the turn. `later` is then given it, once those who asked before have had theirs.
  Turn take(const std::shared_ptr<Strand>& strand, std::uint64_t key, std::function<void(Turn)> later) {
    const auto [place, is_free] = waiting_.try_emplace(key);
    if (is_free) return begin_turn(strand, key);
    place->second.push_back(std::move(later));
    return nullptr;
  }

 private:
  Turn begin_turn(const std::shared_ptr<Strand>& strand, std::uint64_t key) {
    return {this, [self = shared_from_this(), strand, key](void* /*turns*/) {
              strand->post([self, strand, key] { self->pass_on(strand, key); });
            }};
  }

  void pass_on(const std::shared_ptr<Strand>& strand, std::uint64_t key) {
    const auto place = waiting_.find(key);
    if (place->second.empty()) return static_cast<void>(waiting_.erase(place));
    const std::function<void(Turn)> next = std::move(place->second.front());
    place->second.pop_front();
    next(begin_turn(strand, key));
  }

  /// It has an entry for each turn that is taken.
  std::map<std::uint64_t, std::deque<std::function<void(Turn)>>> waiting_;
};

}  // namespace coterie::detail
