#pragma once

#include <memory>

#include "transport/tls_engine.hpp"
#include "transport/transport.hpp"

namespace coterie::detail {

/// The plaintext of the TLS connection on `inner`, whose handshake `engine` has finished. An observer must own the
/// stream. An end that the peer did not announce inside TLS is read as an error, and so is any damaged record.
std::unique_ptr<Stream> make_tls_stream(asio::any_io_executor executor, std::unique_ptr<Stream> inner,
                                        std::unique_ptr<TlsEngine> engine);

}  // namespace coterie::detail
