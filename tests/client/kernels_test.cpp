// What travels, and what a program's own kernels see of it.

#include <atomic>
#include <cstdint>
#include <deque>
#include <tuple>

#include "support/cluster.hpp"
#include "support/gate.hpp"

namespace {

void check_every_route(const Cluster& c, const co::Tensor& tensor) {
  INFO("shape " << to_string(tensor.shape()));
  co::Handle handle = c.worker(0).put(tensor);
  for (const co::Device& next : {c.ctx.device(task(0) + "/cpu:1"), c.worker(1), c.ctx.local()}) {
    handle = handle.to(next);
    CHECK((c.fetch(handle) == tensor));
  }
}

/// A scheduler that runs nothing until the test does.
class Jobs {
 public:
  co::Compute compute() {
    return [this](co::Job job) {
      const std::lock_guard lock(mutex_);
      jobs_.push_back(std::move(job));
    };
  }
  co::Job take() {
    co::Job job;
    eventually([&] {
      const std::lock_guard lock(mutex_);
      if (jobs_.empty()) return false;
      job = std::move(jobs_.front());
      jobs_.pop_front();
      return true;
    });
    return job;
  }

 private:
  std::mutex mutex_;
  std::deque<co::Job> jobs_;
};

co::Tensor first_of(const co::Tensor& a, const co::Tensor& /*b*/) { return a; }

}  // namespace

TEST_CASE("empty, odd and large tensors go by every route", "[shapes]") {
  const Cluster c(2, {}, {.cpu_devices = 2});
  check_every_route(c, number(7));
  check_every_route(c, co::Tensor::zeros(co::DType::f64, {0}));
  check_every_route(c, co::Tensor::zeros(co::DType::boolean, {1, 0, 2}));
  check_every_route(c, co::Tensor::of<bool>({3}, {true, false, true}));
  for (const std::size_t size : {4U << 10U, 256U << 10U}) {
    for (const std::size_t near : {size - 4, size, size + 4}) check_every_route(c, ramp(near));
  }
  const co::Tensor large = ramp((64U << 20U) + 4);
  for (const std::size_t size : {(64U << 20U) - 1, (64U << 20U) + 1}) {
    check_every_route(c, co::Tensor::from_bytes(co::DType::u8, {size}, large.bytes().first(size)));
  }
  const co::Tensor by_columns = co::Tensor::of<float>({2, 2}, {1, 3, 2, 4}, co::Order::column_major);
  CHECK(c.fetch(c.worker(0).put(by_columns)) == matrix_m());
}

TEST_CASE("sizes that overflow 32 bits go by every route", "[.huge]") {
  const std::size_t size = GENERATE(std::size_t{512} << 20U, std::size_t{2} << 30U, std::size_t{4} << 30U) + 4;
  INFO(size << " bytes");
  const Cluster c(2, {.peer_timeout = patience});
  // At most two copies exist at a time.
  co::Handle handle = c.worker(0).put(ramp(size));
  c.wait(handle.ready());
  handle = handle.to(c.worker(1));
  c.wait(handle.ready());
  c.await_stats(0, holds_nothing);
  const co::Tensor back = c.fetch(handle);
  REQUIRE(back.size_bytes() == size);
  const int* values = back.values<int>().data();
  std::size_t right = 0;
  for (const std::size_t count = back.size(); right < count && values[right] == static_cast<int>(right);) ++right;
  CHECK(right == back.size());
}

TEST_CASE("a kernel's inputs and outputs come from its signature", "[registry]") {
  co::Registry ops;
  ops.add("First", first_of);
  ops.add("Swap", [](co::Tensor a, co::Tensor b) { return std::tuple(std::move(b), std::move(a)); });
  ops.add("Make", [](co::Call& call) { return number(call.attr<int>("value") + call.attr<int>("more", 1)); });
  ops.add("Where", [](co::Call& call, const co::Tensor&) { throw co::Error(co::Code::aborted, call.device()); });
  ops.add("Drop", [](const co::Tensor&) {});
  check_error(error_of([&] { ops.add("Drop", [] {}); }), co::Code::already_exists, "Drop");

  const Cluster c(1, {.ops = ops}, {.ops = ops});
  for (const co::Device& device : {c.worker(0), c.ctx.local()}) {
    CHECK(c.fetch(device.run("First", number(1), number(2))) == number(1));
    const auto [a, b] = device.run<2>("Swap", number(1), matrix_m());
    CHECK(c.fetch(a) == matrix_m());
    CHECK(c.fetch(b) == number(1));
    CHECK(c.fetch(device.run("Make", co::attr("value", 41))) == number(42));
    check_error(c.error_of(device.run("Make").fetch()), co::Code::invalid_argument, "'value'");
    CHECK(c.error_of(device.run("Where", a).ready()).message() == device.name().str());

    const co::Handle nothing = device.run("Drop", a);
    c.wait(nothing.ready());
    check_error(c.error_of(nothing.fetch()), co::Code::invalid_argument, "no output");
    check_error(c.error_of(device.run("Drop", nothing).ready()), co::Code::invalid_argument, "no output");
  }
}

TEST_CASE("kernels run on the host's scheduler, once, and a dropped job fails its op", "[compute]") {
  Jobs jobs;
  const auto ran_on = std::make_shared<std::vector<std::thread::id>>();
  co::Registry ops;
  ops.add("Note", [ran_on] { ran_on->push_back(std::this_thread::get_id()); });
  const Cluster c(1, {.ops = ops, .compute = jobs.compute()}, {.ops = ops, .compute = jobs.compute()});
  for (const co::Device& device : {c.worker(0), c.ctx.local()}) {
    const co::Handle run = device.run("Note");
    const co::Job job = jobs.take();
    job();
    job();
    c.wait(run.ready());
    CHECK(std::exchange(*ran_on, {}) == std::vector{std::this_thread::get_id()});

    const co::Handle dropped = device.run("Note");
    jobs.take();
    check_error(c.error_of(dropped.ready()), co::Code::cancelled, "Note");
  }
}

TEST_CASE("a job may outlive its server and the loop", "[compute]") {
  Jobs jobs;
  const Gate gate;
  co::Job late;
  {
    const Cluster c(1, {}, {.ops = gate.added_to(), .compute = jobs.compute()});
    c.worker(0).run("Hold", number(1));
    c.worker(0).run("Hold", number(2));
    late = jobs.take();
  }
  late();
  CHECK(gate.entered() == 0);
}

TEST_CASE("a scheduler that throws fails the op", "[compute]") {
  const Gate gate;
  const co::Compute full = [](const co::Job&) { throw std::length_error("the queue is full"); };
  const Cluster c(1, {}, {.ops = gate.added_to(), .compute = full});
  check_error(c.error_of(c.worker(0).run("Hold", number(1)).ready()), co::Code::cancelled, "Hold");
}

TEST_CASE("an input's buffer is reused only when nobody else holds it", "[reuse]") {
  const Gate gate;
  co::Registry ops = gate.added_to();
  ops.add("Address", [](const co::Tensor& x) {
    return co::Tensor::scalar<std::uint64_t>(reinterpret_cast<std::uintptr_t>(x.bytes().data()));
  });
  const Cluster c(1, {.ops = ops}, {.ops = ops});
  const co::Device w = c.worker(0);
  co::Handle x = w.put(ramp(1U << 20U));
  const co::Tensor address = c.fetch(w.run("Address", x));
  CHECK(c.fetch(w.run("Address", w.run("Neg", x))) != address);
  CHECK(c.fetch(x) == ramp(1U << 20U));

  // The gate makes sure that the release has arrived when the op starts.
  x = w.run("Neg", x, co::after(w.run("Hold", number(0))));
  c.wait(c.ctx.stats(task(0)));
  gate.open();
  CHECK(c.fetch(w.run("Address", x)) == address);

  const co::Tensor mine = ramp(1U << 20U);
  c.wait(c.ctx.local().run("Neg", mine).ready());
  CHECK(mine == ramp(1U << 20U));
}

TEST_CASE("a tensor that was put does not change with the caller's copy", "[reuse]") {
  const Cluster c(1);
  for (const co::Device& device : {c.worker(0), c.ctx.local()}) {
    co::Tensor mine = ramp(8U << 20U);
    const co::Handle handle = device.put(mine);
    mine.mutable_values<int>().back() = -1;
    co::Tensor fetched = c.fetch(handle);
    fetched.mutable_values<int>().front() = -1;
    CHECK(c.fetch(handle) == ramp(8U << 20U));
  }
}
