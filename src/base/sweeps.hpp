#pragma once

#include <cstddef>

namespace coterie::detail {

/// Paces the search of a queue for cancelled waits, so that cancelling N of them one by one costs O(N). A short queue
/// is searched every time, and a long one once an eighth of it may have been cancelled.
class Sweeps {
 public:
  /// Call it once for each wait that may have been cancelled.
  bool due(std::size_t queued) noexcept {
    if (queued > 64 && 8 * ++cancelled_ < queued) return false;
    cancelled_ = 0;
    return true;
  }

 private:
  std::size_t cancelled_ = 0;
};

}  // namespace coterie::detail
