#pragma once

// Setting up a stream in shared memory. Nothing here waits, and each step throws an `Error` that says why it cannot be.

#include <array>
#include <memory>

#include "base/file.hpp"
#include "transport/transport.hpp"

namespace coterie::detail {

using Nonce = std::array<std::byte, 16>;

/// A Unix socket with that name in the abstract namespace, which only this host reaches and which leaves no file.
File listen_on_host(const Nonce& name);

/// Connects to that socket, and hands it new rings with `token`. `peer` is for `Stream::peer`.
std::unique_ptr<Stream> offer_rings(const asio::any_io_executor& executor, const Nonce& name, const Nonce& token,
                                    std::string peer);

/// Takes the rings that have been offered with `token`, and ignores any other caller.
std::unique_ptr<Stream> take_rings(const asio::any_io_executor& executor, const File& listener, const Nonce& token,
                                   std::string peer);

}  // namespace coterie::detail
