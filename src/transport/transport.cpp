#include "transport/transport.hpp"

namespace coterie::detail {
namespace {

class NetworkService final : public asio::execution_context::service {
 public:
  using key_type = NetworkService;               // NOLINT(readability-identifier-naming): Asio's name
  static inline asio::execution_context::id id;  // Asio tells services apart by this object's address.

  explicit NetworkService(asio::execution_context& context) : service(context) {}

  std::shared_ptr<Network> network = tcp_network();

 private:
  void shutdown() override {}
};

}  // namespace

std::shared_ptr<Network> Network::of(const asio::any_io_executor& executor) {
  return asio::use_service<NetworkService>(asio::query(executor, asio::execution::context)).network;
}

void Network::install(asio::execution_context& context, std::shared_ptr<Network> network) {
  asio::use_service<NetworkService>(context).network = std::move(network);
}

}  // namespace coterie::detail
