#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

namespace coterie::detail {

/// `memcpy`, with no call for the few bytes of a small message.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  const auto both_ends = [&]<std::size_t Width>() {
    std::memcpy(to, from, Width);
    std::memcpy(to + size - Width, from + size - Width, Width);
  };
  if (size > 64) {
    std::memcpy(to, from, size);
  } else if (size >= 32) {
    both_ends.operator()<32>();
  } else if (size >= 16) {
    both_ends.operator()<16>();
  } else if (size >= 8) {
    both_ends.operator()<8>();
  } else if (size >= 4) {
    both_ends.operator()<4>();
  } else {
    for (std::size_t i = 0; i < size; ++i) to[i] = from[i];
  }
}

/// An append-only byte buffer. Appending costs a fraction of a vector's `insert`.
class ByteQueue {
 public:
  bool empty() const noexcept { return size_ == 0; }
  std::size_t size() const noexcept { return size_; }
  std::span<const std::byte> bytes() const noexcept { return {data_.get(), size_}; }

  /// Appends `count` uninitialised bytes, and returns them for the caller to fill.
  std::byte* extend(std::size_t count) {
    if (count > capacity_ - size_) grow(count);
    return data_.get() + std::exchange(size_, size_ + count);
  }
  void append(std::span<const std::byte> more) { copy_bytes(extend(more.size()), more.data(), more.size()); }
  /// Gives back the last `count` bytes, for a caller that extended by an upper bound.
  void drop_back(std::size_t count) noexcept { size_ -= count; }
  std::byte* data() noexcept { return data_.get(); }

  /// Empties the queue. Keeps the memory, unless that is more than `kept` bytes.
  void clear(std::size_t kept) noexcept {
    size_ = 0;
    if (capacity_ > kept) *this = {};
  }

 private:
  [[gnu::noinline]] void grow(std::size_t count) {
    const std::size_t capacity = std::max(2 * capacity_, size_ + count);
    auto larger = std::make_unique_for_overwrite<std::byte[]>(capacity);
    std::copy_n(data_.get(), size_, larger.get());
    data_ = std::move(larger);
    capacity_ = capacity;
  }

  std::unique_ptr<std::byte[]> data_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace coterie::detail
