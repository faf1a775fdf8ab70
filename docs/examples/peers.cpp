// The program behind docs/peers.md: three ranks, here in one process. It checks each result that the page states.

#include <coterie/coterie.hpp>

#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>

#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace co = coterie;
using namespace std::chrono_literals;

namespace {

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("the page is wrong about ") + what);
}

co::Async<> steps(co::Session session, co::Group all) {
  co::StepSequence steps = session.step_sequence(/*key=*/7);
  co_await steps.refresh();
  for (int round = 0; round < 3; ++round) {
    co::StepId id = steps.next();  // the same on every task
    co::Rendezvous r = session.rendezvous(id);
    if (session.rank() == 0) co_await r.send(session.task(1), "grad", co::Tensor::scalar(round));
    if (session.rank() == 1) {
      co::Tensor grad = co_await r.recv(session.task(0), "grad");
      expect(grad.item<int>() == round, "the rendezvous");
    }
    co::Tensor highest = co_await all.in_step(id).all_reduce(co::Tensor::scalar(id), co::Reduce::max);
    expect(highest.item<co::StepId>() == id, "step ids");
    steps.retire(id);
  }
}

co::Async<> results(co::Group all) {
  const int base = 10 * all.rank();
  const co::Tensor own = co::Tensor::of<int>({4}, {base, base + 1, base + 2, base + 3});
  auto got = co_await co::all(all.all_reduce(own), all.broadcast(own, 1), all.all_gather(own), all.reduce_scatter(own),
                              all.all_to_all(own));
  const auto is = [](const co::Tensor& tensor, const std::vector<int>& values) {
    return tensor == co::Tensor::of<int>({values.size()}, values);
  };
  const std::vector<std::vector<int>> scattered{{30, 33}, {36}, {39}};
  const std::vector<std::vector<int>> dealt{{0, 1, 10, 11, 20, 21}, {2, 12, 22}, {3, 13, 23}};
  expect(is(std::get<0>(got), {30, 33, 36, 39}), "all_reduce");
  expect(is(std::get<1>(got), {10, 11, 12, 13}), "broadcast");
  expect(is(std::get<2>(got), {0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23}), "all_gather");
  expect(is(std::get<3>(got), scattered[all.rank()]), "reduce_scatter");
  expect(is(std::get<4>(got), dealt[all.rank()]), "all_to_all");
}

co::Async<> overlap(co::Group all, co::Tensor gradient, co::Tensor loss) {
  co::Async<co::Tensor> under_way = all.all_reduce(std::move(gradient), co::Reduce::mean);
  co::Tensor worst = co_await all.all_reduce(loss, co::Reduce::max);
  gradient = co_await std::move(under_way);
  expect(gradient.item<float>() == 1 && worst.item<float>() == 2, "overlapping collectives");

  const auto next_batch = [] { return co::Tensor::scalar(3); };
  co::Async<co::Tensor> averaging = all.all_reduce(std::move(gradient), co::Reduce::mean);
  co::Tensor batch = co_await co::offload([&] { return next_batch(); });
  gradient = co_await std::move(averaging);
  expect(gradient.item<float>() == 1 && batch.item<int>() == 3, "offload");
}

co::Async<> mismatch(co::Group all) {
  co::Tensor x = co::Tensor::zeros(co::DType::f32, {all.rank() == 2 ? 5 : 4});
  co::Result<co::Tensor> sum = co_await co::attempt(co::within(30s, all.all_reduce(x)));
  expect(!sum && std::string(sum.error().what()) ==
                     "all_reduce on /job:worker/replica:0/task:2: its shape is [5], but that of "
                     "/job:worker/replica:0/task:0 is [4]",
         "a mismatch");
}

co::Async<co::Group> survive(co::Session session, int rounds) {
  co::Group all = co_await session.group("all");
  for (int done = 0; done < rounds;) {
    co::Result<co::Tensor> furthest = co_await co::attempt(all.all_reduce(co::Tensor::scalar(done), co::Reduce::max));
    if (!furthest && furthest.error().code() != co::Code::unavailable) throw co::Error(furthest.error());
    if (furthest) done = furthest->item<int>() + 1;
    if (!furthest || all.joiners_waiting()) all = co_await session.regroup("all", {.min_size = 2});
  }
  co_return all;
}

co::Async<> peer(co::ServerOptions options) {
  co::Server server = co_await co::Server::start(options);
  co::Session session = server.session();
  co::Group all = co_await session.group("all");
  co::Tensor sum = co_await all.all_reduce(co::Tensor::scalar(session.rank()));
  expect(sum.item<int>() == 3, "the first sum");

  co_await steps(session, all);
  co_await results(all);
  const co::Tensor rank = co::Tensor::scalar(static_cast<float>(all.rank()));
  co_await overlap(all, rank, rank);
  co_await mismatch(all);

  // Rank 0 leaves early.
  const int rounds = session.rank() == 0 ? 3 : 6;
  all = co_await survive(session, rounds);
  expect(session.rank() == 0 || (all.size() == 2 && all.generation() == 1), "regrouping");
  co_await server.stop();
}

}  // namespace

int main() try {
  // A launcher would choose the port. This holds a free one, at which task 0 may still listen.
  asio::io_context io;
  asio::ip::tcp::acceptor port(io, asio::ip::tcp::v4());
  port.set_option(asio::socket_base::reuse_address(true));
  port.bind({asio::ip::address_v4::loopback(), 0});
  const std::string meet_at = "127.0.0.1:" + std::to_string(port.local_endpoint().port());

  std::vector<co::Async<>> ranks;
  ranks.reserve(3);
  for (int rank = 0; rank < 3; ++rank) {
    ranks.push_back(peer({.task = co::DeviceName::of_task("worker", rank), .meet_at = meet_at, .cluster_size = 3}));
  }
  co::sync_wait(co::all(std::move(ranks)));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
