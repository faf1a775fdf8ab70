#pragma once

// No user code may run under one of the library's locks, since it may call the library. A build with
// `COTERIE_CHECK_LOCKS` asserts that; in any other, these cost nothing.

#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace coterie::detail {

#ifdef COTERIE_CHECK_LOCKS

inline thread_local int locks_held = 0;

class CheckedMutex {
 public:
  void lock() {
    mutex_.lock();
    ++locks_held;
  }
  void unlock() noexcept {
    --locks_held;
    mutex_.unlock();
  }

 private:
  std::mutex mutex_;
};

/// Call it just before running a user's callback, destructor, sink or kernel.
inline void before_user_code(const char* what) noexcept {
  if (locks_held == 0) return;
  std::fprintf(stderr, "coterie: %s would run under a lock\n", what);
  std::abort();
}

#else

using CheckedMutex = std::mutex;

inline void before_user_code(const char* /*what*/) noexcept {}

#endif

}  // namespace coterie::detail
