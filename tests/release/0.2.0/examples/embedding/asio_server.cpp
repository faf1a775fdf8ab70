// An Asio server on a multi-threaded io_context. Each connection's coroutine uses the one shared Context.

#include <array>
#include <future>
#include <thread>
#include <vector>

#include "examples.hpp"

#include <asio/ip/tcp.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>

namespace {

using asio::ip::tcp;

constexpr int connections = 32;
constexpr int requests = 10;

/// Answers each number with its square, which a worker computes.
co::Async<> answer(tcp::socket socket, co::Context ctx) {
  for (int i = 0; i < requests; ++i) {
    int number = 0;
    co_await asio::async_read(socket, asio::buffer(&number, sizeof number), asio::use_awaitable);
    const co::Handle square = ctx.device("/job:worker").run("Square", co::Tensor::scalar(number));
    const co::Tensor result = co_await square.fetch();
    co_await asio::async_write(socket, asio::buffer(result.bytes().data(), result.size_bytes()), asio::use_awaitable);
  }
}

void rethrow(const std::exception_ptr& thrown) {
  if (thrown) std::rethrow_exception(thrown);
}

co::Async<> listen(tcp::acceptor acceptor, co::Context ctx) {
  for (int i = 0; i < connections; ++i) {
    tcp::socket socket = co_await acceptor.async_accept(asio::use_awaitable);
    asio::co_spawn(acceptor.get_executor(), answer(std::move(socket), ctx), rethrow);  // on no strand
  }
}

co::Async<int> count_right_answers(tcp::endpoint server, int first) {
  tcp::socket socket(co_await asio::this_coro::executor);
  co_await socket.async_connect(server, asio::use_awaitable);
  int right = 0;
  for (int number = first; number < first + requests; ++number) {
    int square = 0;
    co_await asio::async_write(socket, asio::buffer(&number, sizeof number), asio::use_awaitable);
    co_await asio::async_read(socket, asio::buffer(&square, sizeof square), asio::use_awaitable);
    right += square == number * number ? 1 : 0;
  }
  co_return right;
}

co::Async<> serve_and_ask(asio::any_io_executor executor) {
  const co::Server worker = co_await co::Server::start();
  const co::Context ctx = co_await co::Context::connect(cluster_of(worker));
  tcp::acceptor acceptor(executor, {asio::ip::address_v4::loopback(), 0});

  std::vector<co::Async<int>> clients;
  clients.reserve(connections);
  for (int i = 0; i < connections; ++i) clients.push_back(count_right_answers(acceptor.local_endpoint(), i * requests));
  asio::co_spawn(executor, listen(std::move(acceptor), ctx), rethrow);
  const std::vector<int> right = co_await co::all(std::move(clients));
  support::check(right == std::vector(connections, requests), "every connection got its own answers");

  co_await ctx.close();
  co_await worker.stop();
}

}  // namespace

void asio_server() {
  asio::io_context io;
  asio::co_spawn(io, serve_and_ask(io.get_executor()), rethrow);
  const auto run = [&io] {
    try {
      io.run();
    } catch (...) {
      io.stop();
      throw;
    }
  };
  std::array<std::future<void>, 4> threads;
  for (auto& thread : threads) thread = std::async(std::launch::async, run);
  for (auto& thread : threads) thread.get();
}
