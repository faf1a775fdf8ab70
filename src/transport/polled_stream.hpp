#pragma once

#include "base/own_loop.hpp"
#include "transport/transport.hpp"

namespace coterie::detail {

/// A stream that an `OwnLoop` may poll instead of waiting on the kernel. It therefore holds its observers itself.
class PolledStream : public Stream, protected Poller {
 public:
  PolledStream(const PolledStream&) = delete;
  PolledStream& operator=(const PolledStream&) = delete;

 protected:
  /// The pending read and write. An observer owns its stream, so the loop breaks that cycle when it ends.
  struct Waiting final : LoopOwned {
    void abandon() noexcept override { const std::array leaving{std::move(reader), std::move(writer)}; }

    std::shared_ptr<Observer> reader;
    std::shared_ptr<Observer> writer;
    std::span<std::byte> first;
    std::span<std::byte> second;
    bool stream_exists = true;
  };

  explicit PolledStream(const asio::any_io_executor& executor)
      : executor_(executor), loop_(Loop::of(executor)), own_loop_(OwnLoop::behind(executor)) {
    loop_->unless_ended([this](auto& owned) { place_ = owned.insert(owned.end(), waiting_); });
  }

  ~PolledStream() override {
    stop_polling();
    waiting_->stream_exists = false;
    loop_->unless_ended([this](auto& owned) { owned.erase(place_); });
  }

  /// Asks the loop to poll this stream, and returns whether it does. Only an `OwnLoop` can.
  bool start_polling(bool makes_syscall) {
    if (!polled_ && own_loop_ != nullptr) polled_ = own_loop_->start_polling(*this, makes_syscall);
    return polled_;
  }

  void stop_polling() noexcept {
    if (std::exchange(polled_, false)) own_loop_->stop_polling(*this);
  }

  /// How many streams have been active on this loop lately, as far as it knows.
  std::size_t busy_streams() const noexcept { return own_loop_ != nullptr ? own_loop_->poller_count() : 1; }

  const asio::any_io_executor executor_;
  const std::shared_ptr<Waiting> waiting_ = std::make_shared<Waiting>();
  /// Whether the loop polls this stream. `on_polling_stopped` must clear it.
  bool polled_ = false;

 private:
  const std::shared_ptr<Loop> loop_;
  OwnLoop* const own_loop_;
  Loop::Place place_;
};

}  // namespace coterie::detail
