#pragma once

// The procedures of the tests' workers, in this process or in `pool_worker`.

#include <coterie/kernel/registry.hpp>
#include <coterie/store/store.hpp>

#include <unistd.h>

#include <csignal>
#include <stdexcept>
#include <thread>

namespace procedures {

namespace co = coterie;

struct Ran {
  std::string device;
  std::uint64_t id = 0;
  std::uint32_t attempt = 0;
};

inline constexpr co::Procedure<double(std::string, std::vector<double>)> score{"score"};
inline constexpr co::Procedure<std::vector<co::Tensor>(std::vector<co::Tensor>)> echo{"echo"};
inline constexpr co::Procedure<Ran(co::Tensor)> where{"where"};
/// Throws for a negative number, and kills its process for 666.
inline constexpr co::Procedure<int(int)> square{"square"};
/// Adds one to the store's key `KEY/began`, and waits until `KEY/go` is set.
inline constexpr co::Procedure<Ran(std::string)> hold{"hold"};
/// Takes no time, or keeps its thread for a minute, and heeds no request to stop.
inline constexpr co::Procedure<void(bool)> stall{"stall"};
/// Adds one to the key, and then takes so many microseconds.
inline constexpr co::Procedure<void(std::string, int)> count_run{"count_run"};

inline co::Async<Ran> await_go(co::Call& call, std::string key) {
  const co::Store store = call.store();
  co_await store.add(key + "/began", 1);
  co_await store.get(key + "/go");
  co_return Ran{call.device(), call.id(), call.attempt()};
}

inline co::Async<> count_and_sleep(co::Call& call, std::string key, int microseconds) {
  co_await call.store().add(std::move(key), 1);
  std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
}

inline co::Registry all() {
  co::Registry ops = co::Registry::standard();
  ops.add(score, [](const std::string& name, const std::vector<double>& xs) {
    auto total = static_cast<double>(name.size());
    for (const double x : xs) total += x;
    return total;
  });
  ops.add(echo, [](std::vector<co::Tensor> tensors) { return tensors; });
  ops.add(where, [](co::Call& call, const co::Tensor& /*x*/) { return Ran{call.device(), call.id(), call.attempt()}; });
  ops.add(square, [](int n) {
    if (n < 0) throw std::invalid_argument("it is negative");
    if (n == 666) kill(getpid(), SIGKILL);
    return n * n;
  });
  ops.add(stall, [](bool does) {
    if (does) std::this_thread::sleep_for(std::chrono::minutes(1));
  });
  ops.add(hold, await_go).add(count_run, count_and_sleep);
  return ops;
}

}  // namespace procedures
