#pragma once

#include <coterie/base/loop.hpp>

#include <cstdint>
#include <memory>

namespace fuzz {

/// A loop on which time stands still and randomness comes from a seed, so that an input always does the same.
class StillLoop {
 public:
  explicit StillLoop(std::uint8_t seed) {
    const auto loop = coterie::detail::Loop::of(context_);
    loop->replace_sources(std::make_shared<StoppedClock>(), std::make_shared<Sequence>(seed));
    loop->promise_one_thread();
  }

  asio::any_io_executor executor() { return context_.get_executor(); }
  /// Runs until nothing is ready.
  void settle() {
    context_.restart();
    context_.poll();
  }

 private:
  struct StoppedClock final : coterie::detail::Clock {
    coterie::detail::Instant now() const override { return {}; }
    Alarm set_alarm(const asio::any_io_executor& /*executor*/, coterie::detail::Instant /*when*/,
                    std::function<void()> ring) override {
      return std::make_shared<std::function<void()>>(std::move(ring));
    }
  };

  struct Sequence final : coterie::detail::Random {
    explicit Sequence(std::uint8_t seed) : next(seed) {}
    void fill(std::span<std::byte> bytes) override {
      for (std::byte& byte : bytes) byte = std::byte{next++};
    }
    std::uint8_t next;
  };

  asio::io_context context_{1};
};

}  // namespace fuzz
