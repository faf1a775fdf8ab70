// The program that the scripts beside it run under each launcher. It prints its place and the result of a collective.
//
// usage: launch_peer [RANK]. That rank kills itself once the group stands, and the others wait for its replacement.

#include <coterie/base/async.hpp>
#include <coterie/base/runtime.hpp>
#include <coterie/server/server.hpp>

#include <csignal>
#include <cstdint>
#include <iostream>
#include <string>

namespace co = coterie;

namespace {

co::Async<> run(int victim) {
  co::ServerOptions options = co::ServerOptions::from_environment();
  options.connect_timeout = std::chrono::minutes(2);
  const co::Server server = co_await co::Server::start(std::move(options));
  const co::Session session = server.session();
  co::Group group = co_await session.group("all");

  if (victim >= 0 && group.generation() == 0) {
    co_await co::attempt(group.barrier());  // the victim passes it only once all have their group
    if (session.rank() == victim) std::raise(SIGKILL);
    const co::Result<> second = co_await co::attempt(group.barrier());
    std::cout << (second ? "nobody was lost" : second.error().what()) << '\n';
    const co::RegroupOptions everyone{.min_size = session.size()};
    group = co_await session.regroup("all", everyone);
  }

  const co::Tensor sum = co_await group.all_reduce(co::Tensor::scalar(std::int64_t{1} << session.rank()));
  std::cout << "rank " << session.rank() << " of " << session.size() << " sum " << sum.item<std::int64_t>()
            << " generation " << group.generation() << " cluster " << session.cluster().str() << '\n'
            << std::flush;
  co_await server.stop();
}

}  // namespace

int main(int argc, char** argv) try {
  co::sync_wait(run(argc > 1 ? std::stoi(argv[1]) : -1));
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string("peer: ") + error.what() + "\n";
  return 1;
}
