#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "wire/capnp.hpp"

#include <kj/async-io.h>

namespace coterie::detail {

/// The byte stream that Cap'n Proto RPC believes it is on. The link feeds one end and empties the other.
class KjPipe final : public kj::AsyncIoStream {
 public:
  void feed(std::span<const std::byte> bytes) {
    input_.insert(input_.end(), bytes.begin(), bytes.end());
    if (reader_ && input_.size() - consumed_ >= wanted_) (*std::exchange(reader_, std::nullopt))->fulfill();
  }
  std::vector<std::byte> take_output() { return std::exchange(output_, {}); }

  kj::Promise<std::size_t> tryRead(void* buffer, std::size_t least, std::size_t most) override {
    const std::size_t available = input_.size() - consumed_;
    if (available < least) {
      auto waiting = kj::newPromiseAndFulfiller<void>();
      reader_ = kj::mv(waiting.fulfiller);
      wanted_ = least;
      return waiting.promise.then([this, buffer, least, most] { return tryRead(buffer, least, most); });
    }
    const std::size_t count = std::min(available, most);
    if (count != 0) std::memcpy(buffer, &input_[consumed_], count);
    consumed_ += count;
    if (2 * consumed_ >= input_.size()) {
      input_.erase(input_.begin(), input_.begin() + static_cast<std::ptrdiff_t>(std::exchange(consumed_, 0)));
    }
    return count;
  }

  kj::Promise<void> write(const void* buffer, std::size_t size) override {
    const auto* bytes = static_cast<const std::byte*>(buffer);
    output_.insert(output_.end(), bytes, bytes + size);
    return kj::READY_NOW;
  }
  kj::Promise<void> write(kj::ArrayPtr<const kj::ArrayPtr<const kj::byte>> pieces) override {
    for (const auto piece : pieces) {
      const auto bytes = std::as_bytes(std::span(piece.begin(), piece.size()));
      output_.insert(output_.end(), bytes.begin(), bytes.end());
    }
    return kj::READY_NOW;
  }

  kj::Promise<void> whenWriteDisconnected() override { return kj::NEVER_DONE; }
  void shutdownWrite() override { shut_down_ = true; }
  /// The RPC system gave up on the peer.
  bool shut_down() const noexcept { return shut_down_; }

 private:
  std::vector<std::byte> input_;
  std::size_t consumed_ = 0;
  std::vector<std::byte> output_;
  std::optional<kj::Own<kj::PromiseFulfiller<void>>> reader_;
  std::size_t wanted_ = 0;
  bool shut_down_ = false;
};

}  // namespace coterie::detail
