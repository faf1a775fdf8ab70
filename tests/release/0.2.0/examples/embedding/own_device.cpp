// A device of the user's own, whose memory the host cannot read.

#include <atomic>
#include <cstring>
#include <functional>
#include <vector>

#include "examples.hpp"

namespace {

/// Stands in for an accelerator's driver. Its addresses are handles: the elements are not behind them.
class Card final : public co::DeviceMemory {
 public:
  void* allocate(std::size_t size) override { return new Block((size + 3) / 4); }
  void deallocate(void* address, std::size_t /*size*/) noexcept override { delete static_cast<Block*>(address); }
  void copy_to_device(std::span<const std::byte> from, void* to) override {
    std::memcpy(static_cast<Block*>(to)->data(), from.data(), from.size());
  }
  void copy_to_host(const void* from, std::span<std::byte> to) override {
    std::memcpy(to.data(), static_cast<const Block*>(from)->data(), to.size());
    ++downloads;
  }

  static void add(const void* a, const void* b, void* sum, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      (*static_cast<Block*>(sum))[i] = (*static_cast<const Block*>(a))[i] + (*static_cast<const Block*>(b))[i];
    }
  }

  std::atomic<int> downloads{0};

 private:
  using Block = std::vector<float>;
};

co::Tensor add_on_card(co::Call& call, const co::Tensor& a, const co::Tensor& b) {
  if (a.dtype() != co::DType::f32 || b.dtype() != co::DType::f32 || a.shape() != b.shape()) {
    throw co::Error(co::Code::invalid_argument, "the card adds f32 tensors of one shape");
  }
  co::Tensor sum = call.allocate(a.dtype(), a.shape());  // on the card, like the inputs
  Card::add(a.device_address(), b.device_address(), sum.mutable_device_address(), sum.size());
  return sum;
}

co::Async<> use_card(std::shared_ptr<Card> card) {
  co::DeviceOptions device{.type = "CARD", .memory = card};
  device.ops.add("Add", add_on_card);
  device.ops.add("Peek", [](const co::Tensor& x) { return co::Tensor::scalar(x.values<float>()[0]); });
  co::ServerOptions options;
  options.devices.push_back(device);
  const co::Server with_card = co_await co::Server::start(options);
  const co::Server plain = co_await co::Server::start();

  co::ClusterSpec cluster = cluster_of(with_card);
  cluster.set("worker", 1, plain.address());
  const co::Context ctx = co_await co::Context::connect(cluster);
  const co::Device accelerator = ctx.device("/job:worker/task:0/device:CARD:0");
  const co::Device cpu = ctx.device("/job:worker/task:1");

  const co::Handle x = accelerator.put(co::Tensor::of<float>({3}, {1, 2, 3}));
  const co::Handle y = accelerator.run("Add", co::ops::add(x, x), cpu.run("Square", x));
  const co::Tensor result = co_await y.fetch();
  support::check(result == co::Tensor::of<float>({3}, {3, 8, 15}), "puts, ops, transfers and fetches work on the card");

  const co::Variable total = accelerator.variable("total", x);
  total.add(y);
  const co::Tensor sum = co_await total.read().fetch();
  support::check(sum == co::Tensor::of<float>({3}, {4, 10, 18}), "so do variables");
  support::check(card->downloads == 3, "only the transfer and the two fetches left the card");

  const co::Result<co::Tensor> peeked = co_await co::attempt(accelerator.run("Peek", x).fetch());
  support::check(!peeked && peeked.error().code() == co::Code::failed_precondition,
                 "reading the card's memory from the host is an error");

  co_await ctx.close();
  co_await with_card.stop();
  co_await plain.stop();
}

}  // namespace

void own_device() { co::sync_wait(use_card(std::make_shared<Card>())); }
