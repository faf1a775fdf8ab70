#include <coterie/base/error.hpp>
#include <coterie/cluster/transport.hpp>

#include <string>

namespace coterie {

std::string_view to_string(Transport transport) noexcept {
  if (transport == Transport::tcp) return "tcp";
  return transport == Transport::shared_memory ? "shm" : "auto";
}

Transport parse_transport(std::string_view text) {
  for (const Transport transport : {Transport::automatic, Transport::tcp, Transport::shared_memory}) {
    if (text == to_string(transport)) return transport;
  }
  throw Error(Code::invalid_argument, "'" + std::string(text) + "' is no transport: choose auto, tcp or shm");
}

}  // namespace coterie
