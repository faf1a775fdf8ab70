#pragma once

// Sets up a stream in shared memory. No function here waits, and each throws an `Error` that says why it failed.

#include <array>
#include <memory>

#include "base/file.hpp"
#include "transport/transport.hpp"

namespace coterie::detail {

using Nonce = std::array<std::byte, 16>;

/// Listens on a Unix socket called `name` in the abstract namespace, which only this host reaches and which leaves no
/// file.
File listen_on_host(const Nonce& name);

/// Connects to the socket `name`, and sends it new rings with `token`. `Stream::peer` will return `peer`.
std::unique_ptr<Stream> offer_rings(const asio::any_io_executor& executor, const Nonce& name, const Nonce& token,
                                    std::string peer);

/// Takes the rings that have been offered with `token`, and ignores any other caller.
std::unique_ptr<Stream> take_rings(const asio::any_io_executor& executor, const File& listener, const Nonce& token,
                                   std::string peer);

}  // namespace coterie::detail
