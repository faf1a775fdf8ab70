#include "memory/headroom.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <exception>

#include "base/control_group.hpp"

namespace coterie::detail {
namespace {

bool can_map(std::size_t size) noexcept {
  void* trial = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return trial != MAP_FAILED && munmap(trial, size) == 0;
}

/// The heap keeps the address space of a burst for as long as one block above it is in use.
std::size_t free_heap_bytes() noexcept {
#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 33
  return mallinfo2().fordblks;
#else
  return 0;
#endif
}

}  // namespace

bool leaves_headroom(std::size_t size, bool from_heap, std::size_t held) noexcept {
  // For all that is no tensor: handles, queues, errors and threads' stacks, until the next check.
  constexpr std::size_t headroom = std::size_t{32} << 20U;
  if (size > SIZE_MAX / 4) return false;
  if (!can_map(size + headroom) && (!from_heap || free_heap_bytes() < size + headroom)) return false;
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
