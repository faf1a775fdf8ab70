#pragma once

#include <coterie/base/result.hpp>

#include <memory>

#include "link/handshake_io.hpp"

namespace coterie::detail {

/// The last part of the handshake. Returns a stream in shared memory, or why there is none; the stream of `io` then
/// stays usable. With `required`, it is tried even through a proxy. Throws if the stream of `io` breaks.
Async<Result<std::unique_ptr<Stream>>> upgrade_to_shared_memory(std::shared_ptr<HandshakeIo> io, Side side,
                                                                bool required);

}  // namespace coterie::detail
