#pragma once

#include "base/own_loop.hpp"
#include "transport/transport.hpp"

namespace coterie::detail {

/// A stream that keeps its own observers, since a loop of Coterie's may poll it in place of waiting on the kernel.
class PolledStream : public Stream, protected Poller {
 public:
  PolledStream(const PolledStream&) = delete;
  PolledStream& operator=(const PolledStream&) = delete;

 protected:
  /// Observers own their stream, so the loop must own them, and drops them when it ends.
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
    cool();
    waiting_->stream_exists = false;
    loop_->unless_ended([this](auto& owned) { owned.erase(place_); });
  }

  /// Whether the loop polls this stream from now on.
  bool heat(bool asks_kernel) {
    if (!hot_ && own_loop_ != nullptr) hot_ = own_loop_->heat(*this, asks_kernel);
    return hot_;
  }

  void cool() noexcept {
    if (std::exchange(hot_, false)) own_loop_->forget(*this);
  }

  const asio::any_io_executor executor_;
  const std::shared_ptr<Waiting> waiting_ = std::make_shared<Waiting>();
  bool hot_ = false;

 private:
  const std::shared_ptr<Loop> loop_;
  OwnLoop* const own_loop_;
  Loop::Place place_;
};

}  // namespace coterie::detail
