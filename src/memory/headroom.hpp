#pragma once

// How near the process is to its limits on memory: those of its address space, of the system and of its control group.

#include <cstddef>

namespace coterie::detail {

/// Whether `size` more bytes leave the process enough to go on with. `held` is the tensor memory that it has already,
/// which a control group does not count until it is written. It costs a few microseconds.
bool leaves_headroom(std::size_t size, bool from_heap, std::size_t held) noexcept;
/// The most freed memory that one allocator may keep for reuse.
std::size_t most_spare_bytes() noexcept;
/// Gives the system the pages that `malloc` holds and does not use.
void release_free_heap() noexcept;

}  // namespace coterie::detail
