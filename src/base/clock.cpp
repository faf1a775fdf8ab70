#include <coterie/base/clock.hpp>

#include <coterie/base/error.hpp>

#include <sys/random.h>

#include <cerrno>
#include <ctime>

#include <fmt/format.h>
#include <asio/steady_timer.hpp>

namespace coterie::detail {
namespace {

class SystemClock final : public Clock {
 public:
  Instant now() const override { return std::chrono::steady_clock::now(); }

  Alarm set_alarm(const asio::any_io_executor& executor, Instant when, std::function<void()> ring) override {
    auto timer = std::make_shared<asio::steady_timer>(executor, when);
    timer->async_wait([ring = std::move(ring)](const asio::error_code& error) {
      if (!error) ring();
    });
    return timer;
  }
};

class SystemRandom final : public Random {
 public:
  void fill(std::span<std::byte> bytes) override {
    while (!bytes.empty()) {
      const ssize_t got = getrandom(bytes.data(), bytes.size(), 0);
      if (got >= 0) {
        bytes = bytes.subspan(static_cast<std::size_t>(got));
      } else if (errno != EINTR) {
        throw Error(Code::internal, "the system gives no random numbers: " + std::system_category().message(errno));
      }
    }
  }
};

}  // namespace

Instant coarse_now() noexcept {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Instant(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
}

std::string describe(Duration duration) {
  const double seconds = duration.count();
  return seconds < 1 ? fmt::format("{:.4g} ms", seconds * 1000) : fmt::format("{:.4g} s", seconds);
}

std::shared_ptr<Clock> system_clock() { return std::make_shared<SystemClock>(); }
std::shared_ptr<Random> system_random() { return std::make_shared<SystemRandom>(); }

}  // namespace coterie::detail
