#pragma once

// One direction of a byte stream in shared memory, without I/O. Neither end trusts what the other has written there.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/byte_queue.hpp"

namespace coterie::detail {

/// A ring of records. Each record starts on its own cache line with its length, which stays zero until the record is
/// complete. A polling reader thus gets a small message with the same cache miss that announces it.
struct Ring {
  static constexpr std::size_t line = 64;
  static constexpr std::size_t capacity = std::size_t{256} << 10U;
  /// A record is short enough that the reader copies one out while the writer copies the next in.
  static constexpr std::size_t longest_record = std::size_t{16} << 10U;
  static constexpr std::size_t prefix = sizeof(std::uint64_t);

  static constexpr std::size_t stride(std::size_t length) noexcept {
    return (prefix + length + line - 1) / line * line;
  }

  std::atomic_ref<std::uint64_t> length_at(std::uint64_t position) noexcept {
    return std::atomic_ref(words[position % capacity / prefix]);
  }
  std::byte* bytes_at(std::uint64_t position) noexcept {
    return reinterpret_cast<std::byte*>(words.data()) + (position % capacity) + prefix;
  }

  // The fields lie two cache lines apart, because processors fetch lines in pairs.
  alignas(2 * line) std::atomic<std::uint64_t> consumed;
  alignas(2 * line) std::atomic<std::uint8_t> reader_asleep;
  alignas(2 * line) std::atomic<std::uint8_t> writer_asleep;
  alignas(2 * line) std::array<std::uint64_t, capacity / prefix> words;
};

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) noexcept : ring_(ring) {}

  /// Writes as much of `first` and then `second` as fits, and returns the number of bytes.
  std::size_t write(std::span<const std::byte> first, std::span<const std::byte> second) noexcept {
    std::size_t written = 0;
    while (!(first.empty() && second.empty()) && has_room()) {
      // Reserve the cache line after the record for the next record's length.
      const std::size_t room =
          std::min({free() - Ring::line, Ring::capacity - (position_ % Ring::capacity), Ring::longest_record});
      const std::size_t length = std::min(room - Ring::prefix, first.size() + second.size());
      const std::size_t of_first = std::min(length, first.size());
      const std::uint64_t next = position_ + Ring::stride(length);
      if (next >= cleared_) ring_.length_at(next).store(0, std::memory_order_relaxed);
      cleared_ = std::max(cleared_, next + Ring::line);
      // Write the record's first cache line last and all at once, because the reader's polling keeps taking that line
      // away from this core.
      std::byte* out = ring_.bytes_at(position_);
      const std::size_t head = std::min(of_first, Ring::line - Ring::prefix);
      if (of_first != length) std::memcpy(out + of_first, second.data(), length - of_first);
      if (head != of_first) copy_bytes(out + head, first.data() + head, of_first - head);
      copy_bytes(out, first.data(), head);
      ring_.length_at(position_).store(length, std::memory_order_release);
      position_ = next;
      first = first.subspan(of_first);
      second = second.subspan(length - of_first);
      written += length;
    }
    // Clear the next lengths now, while the reader is busy, so that the next short record need not wait for the cache
    // line after it.
    const std::uint64_t ahead = position_ + std::min(free(), 8 * Ring::line);
    for (; cleared_ < ahead; cleared_ += Ring::line) ring_.length_at(cleared_).store(0, std::memory_order_relaxed);
    return written;
  }

  bool has_room() noexcept {
    if (free() > Ring::longest_record) return true;
    const std::uint64_t claimed = ring_.consumed.load();
    if (claimed >= consumed_ && claimed <= position_ && claimed % Ring::line == 0) consumed_ = claimed;
    return free() > Ring::longest_record;
  }

 private:
  std::size_t free() const noexcept { return Ring::capacity - (position_ - consumed_); }

  Ring& ring_;
  std::uint64_t position_ = 0;
  std::uint64_t consumed_ = 0;
  std::uint64_t cleared_ = Ring::line;  // each line from `position_` up to here begins with zero
};

class RingReader {
 public:
  explicit RingReader(Ring& ring) noexcept : ring_(ring) {}

  bool has_bytes() const noexcept {
    // Prefetch, so that the rest of a short record comes with its first line, not after it.
    __builtin_prefetch(ring_.bytes_at(position_ + Ring::line));
    __builtin_prefetch(ring_.bytes_at(position_ + (2 * Ring::line)));
    return length_ != 0 || ring_.length_at(position_).load() != 0;
  }
  /// Whether a record had an invalid length, after which nothing more is read.
  bool broken() const noexcept { return broken_; }

  /// Reads what is available and fits in `out`. Stops after a short record, because looking at the next length would
  /// miss the cache.
  std::size_t read(std::span<std::byte> out) noexcept {
    std::size_t got = 0;
    for (bool more = true; more && got < out.size() && (length_ != 0 || begin_record());) {
      const std::size_t count = std::min(length_ - offset_, out.size() - got);
      copy_bytes(out.data() + got, ring_.bytes_at(position_) + offset_, count);
      got += count;
      offset_ += count;
      if (offset_ < length_) break;
      more = length_ > 16 * Ring::line;
      position_ += Ring::stride(length_);
      length_ = offset_ = 0;
    }
    return got;
  }

  /// Publishes the read position to the writer, once it has moved by an eighth of the ring. Returns whether it did so.
  bool make_room() noexcept {
    if (position_ - published_ < Ring::capacity / 8) return false;
    ring_.consumed.store(published_ = position_);
    return true;
  }

 private:
  bool begin_record() noexcept {
    const std::uint64_t length = ring_.length_at(position_).load(std::memory_order_acquire);
    broken_ = broken_ ||
              length > std::min(Ring::longest_record, Ring::capacity - (position_ % Ring::capacity)) - Ring::prefix;
    length_ = broken_ ? 0 : length;
    return length_ != 0;
  }

  Ring& ring_;
  std::uint64_t position_ = 0;
  std::uint64_t published_ = 0;
  std::size_t length_ = 0;  // the length of the record at `position_`, once it is known
  std::size_t offset_ = 0;
  bool broken_ = false;
};

}  // namespace coterie::detail
