#include "memory/headroom.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <exception>

#include "base/control_group.hpp"

namespace coterie::detail {

bool leaves_headroom(std::size_t size, std::size_t held) noexcept {
  // For all that is no tensor: handles, queues, errors and threads' stacks, until the next check.
  constexpr std::size_t headroom = std::size_t{32} << 20U;
  if (size > SIZE_MAX / 4) return false;
  void* trial = mmap(nullptr, size + headroom, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (trial == MAP_FAILED) return false;
  munmap(trial, size + headroom);
  try {
    const ControlGroup& group = ControlGroup::of_process();
    const std::optional<std::size_t> limit = group.memory();
    return !limit || std::max(group.memory_in_use(), held) + size + std::min(headroom, *limit / 4) <= *limit;
  } catch (const std::exception&) {
    return false;
  }
}

std::size_t most_spare_bytes() noexcept {
  constexpr std::size_t most = std::size_t{1} << 30U;
  rlimit address_space{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &address_space);
  return std::min({most, static_cast<std::size_t>(address_space.rlim_cur / 8),
                   ControlGroup::of_process().memory().value_or(SIZE_MAX) / 8});
}

void release_free_heap() noexcept {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace coterie::detail
