#pragma once

// What a child gets of Coterie when the program calls `fork`.

#include <cstdint>
#include <functional>

namespace coterie::detail {

/// Returns `open()`, which is a new socket or negative, and leaves `errno` as that did. In a forked child the socket is
/// replaced by one that leads nowhere. A child that held it would hide this process's death from the peer.
int keep_from_children(const std::function<int()>& open);

/// Changes in the parent, just before each fork.
std::uint32_t forks() noexcept;
/// Changes in each child. An object that noted another value belongs to the parent, whose threads are not here.
std::uint32_t fork_depth() noexcept;

}  // namespace coterie::detail
