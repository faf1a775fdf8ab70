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
/// complete. A polling reader thus gets a short record with the same cache miss that announces it.
///
/// The bytes of a long record lie in a second ring, `bulk`, whose pages a link with only small messages never touches.
/// That one is larger than a core's own cache: writing to lines that the reader still has there takes twice as long.
/// A writer with several busy rings uses only the start of each, so that together they still fit the shared cache.
struct Ring {
  static constexpr std::size_t line = 64;
  static constexpr std::size_t capacity = std::size_t{64} << 10U;
  static constexpr std::size_t bulk_capacity = std::size_t{2} << 20U;
  static constexpr std::size_t prefix = sizeof(std::uint64_t);
  static constexpr std::size_t longest_short = (8 * line) - prefix;
  static constexpr std::size_t longest_record = std::size_t{64} << 10U;
  /// Set in the length of a record whose bytes are in `bulk`.
  static constexpr std::uint64_t in_bulk = std::uint64_t{1} << 32U;
  /// Set too if they are at its start, whatever was left before its end.
  static constexpr std::uint64_t wraps = std::uint64_t{1} << 33U;

  static constexpr std::size_t whole_lines(std::size_t bytes) noexcept { return (bytes + line - 1) / line * line; }

  std::atomic_ref<std::uint64_t> length_at(std::uint64_t position) noexcept {
    return std::atomic_ref(words[position % capacity / prefix]);
  }
  std::byte* bytes_at(std::uint64_t position) noexcept {
    return reinterpret_cast<std::byte*>(words.data()) + (position % capacity) + prefix;
  }

  // The fields lie two cache lines apart, because processors fetch lines in pairs.
  alignas(2 * line) std::atomic<std::uint64_t> consumed;
  std::atomic<std::uint64_t> bulk_consumed;
  alignas(2 * line) std::atomic<std::uint8_t> reader_asleep;
  alignas(2 * line) std::atomic<std::uint8_t> writer_asleep;
  alignas(2 * line) std::array<std::uint64_t, capacity / prefix> words;
  alignas(4096) std::array<std::byte, bulk_capacity> bulk;
};

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) noexcept : ring_(ring) {}

  /// Writes as much of `first` and then `second` as fits, and returns the number of bytes.
  std::size_t write(std::span<const std::byte> first, std::span<const std::byte> second,
                    std::size_t busy_rings = 1) noexcept {
    const std::size_t total = first.size() + second.size();
    if (total - 1 < Ring::line - Ring::prefix && position_ + Ring::line < cleared_ && any_record_fits()) {
      copy_bytes(ring_.bytes_at(position_), first.data(), first.size());
      copy_bytes(ring_.bytes_at(position_) + first.size(), second.data(), second.size());
      ring_.length_at(position_).store(total, std::memory_order_release);
      position_ += Ring::line;
      if (cleared_ < consumed_ + Ring::capacity)
        ring_.length_at(std::exchange(cleared_, cleared_ + Ring::line)).store(0, std::memory_order_relaxed);
      return total;
    }
    lap_ = std::max(Ring::bulk_capacity / std::max<std::size_t>(busy_rings, 1), shortest_lap);
    return write_records(first, second);
  }

  bool has_room() noexcept {
    if (any_record_fits()) return true;
    catch_up(consumed_, ring_.consumed.load(), position_);
    catch_up(bulk_consumed_, ring_.bulk_consumed.load(), bulk_);
    return any_record_fits();
  }

 private:
  static constexpr std::size_t shortest_cut = std::size_t{12} << 10U;
  static constexpr std::size_t shortest_lap = std::size_t{256} << 10U;

  std::size_t write_records(std::span<const std::byte> first, std::span<const std::byte> second) noexcept {
    const std::size_t total = first.size() + second.size();
    // Several records let the reader copy one out while the writer copies the next in.
    const std::size_t longest = std::clamp(Ring::whole_lines(total / 4), shortest_cut, Ring::longest_record);
    std::size_t left = total;
    while (left != 0 && has_room()) {
      const bool is_short = left <= std::min(Ring::longest_short, to_end(position_, Ring::capacity) - Ring::prefix);
      const std::size_t length = is_short ? left : std::min({left, longest, to_end(bulk_, Ring::bulk_capacity)});
      const std::size_t of_first = std::min(length, first.size());
      const std::uint64_t next = position_ + (is_short ? Ring::whole_lines(Ring::prefix + length) : Ring::line);
      if (next >= cleared_) ring_.length_at(next).store(0, std::memory_order_relaxed);
      cleared_ = std::max(cleared_, next + Ring::line);
      // Write a short record's first cache line last and all at once, because the reader's polling keeps taking that
      // line away from this core.
      std::byte* out = is_short ? ring_.bytes_at(position_) : &ring_.bulk[bulk_ % Ring::bulk_capacity];
      const std::size_t head = is_short ? std::min(of_first, Ring::line - Ring::prefix) : 0;
      if (of_first != length) std::memcpy(out + of_first, second.data(), length - of_first);
      if (head != of_first) copy_bytes(out + head, first.data() + head, of_first - head);
      copy_bytes(out, first.data(), head);
      const std::uint64_t place = Ring::in_bulk | (bulk_ % Ring::bulk_capacity == 0 ? Ring::wraps : 0);
      ring_.length_at(position_).store(is_short ? length : length | place, std::memory_order_release);
      position_ = next;
      if (!is_short) bulk_ += Ring::whole_lines(length);
      if (!is_short && bulk_ % Ring::bulk_capacity >= lap_) bulk_ += to_end(bulk_, Ring::bulk_capacity);
      first = first.subspan(of_first);
      second = second.subspan(length - of_first);
      left -= length;
    }
    // Clear the next lengths now, while the reader is busy, so that the next short record need not wait for the cache
    // line after it.
    const std::uint64_t ahead = std::min(consumed_ + Ring::capacity, position_ + (8 * Ring::line));
    for (; cleared_ < ahead; cleared_ += Ring::line) ring_.length_at(cleared_).store(0, std::memory_order_relaxed);
    return total - left;
  }

  static std::size_t to_end(std::uint64_t position, std::size_t capacity) noexcept {
    return capacity - (position % capacity);
  }
  static void catch_up(std::uint64_t& known, std::uint64_t claimed, std::uint64_t written) noexcept {
    if (claimed >= known && claimed <= written && claimed % Ring::line == 0) known = claimed;
  }
  /// The cache line after a record is kept for the next record's length.
  bool any_record_fits() const noexcept {
    return position_ - consumed_ + Ring::prefix + Ring::longest_short + Ring::line <= Ring::capacity &&
           bulk_ - bulk_consumed_ + Ring::longest_record <= Ring::bulk_capacity;
  }

  Ring& ring_;
  std::uint64_t position_ = 0;
  std::uint64_t consumed_ = 0;
  std::uint64_t bulk_ = 0;
  std::uint64_t bulk_consumed_ = 0;
  std::size_t lap_ = Ring::bulk_capacity;
  std::uint64_t cleared_ = Ring::line;  // each line from `position_` up to here begins with zero
};

class RingReader {
 public:
  explicit RingReader(Ring& ring) noexcept : ring_(ring) {}

  bool has_bytes() const noexcept {
    // Prefetch, so that the rest of a short record comes with its first line, not after it.
    __builtin_prefetch(ring_.bytes_at(position_ + Ring::line));
    return !rest_.empty() || ring_.length_at(position_).load() != 0;
  }
  /// Whether a record had an invalid length, after which nothing more is read.
  bool broken() const noexcept { return broken_; }

  /// What is left of the next record; empty if there is none. The bytes stay in place until they are consumed.
  std::span<const std::byte> peek() noexcept {
    if (rest_.empty() && !broken_) begin_record();
    return rest_;
  }
  void consume(std::size_t bytes) noexcept {
    rest_ = rest_.subspan(bytes);
    if (!rest_.empty()) return;
    position_ = next_position_;
    bulk_ = next_bulk_;
  }

  /// Publishes the read positions to the writer, once one has moved far enough. Returns whether it did.
  bool make_room() noexcept {
    if (position_ - published_ < Ring::capacity / 8 && bulk_ - bulk_published_ < Ring::longest_record) return false;
    ring_.bulk_consumed.store(bulk_published_ = bulk_);
    ring_.consumed.store(published_ = position_);
    return true;
  }

 private:
  void begin_record() noexcept {
    const std::uint64_t word = ring_.length_at(position_).load(std::memory_order_acquire);
    if (word == 0) return;
    const bool is_short = (word & Ring::in_bulk) == 0;
    const std::uint64_t length = word & ~(Ring::in_bulk | Ring::wraps);
    const std::uint64_t skipped = (word & Ring::wraps) != 0 ? (0 - bulk_) % Ring::bulk_capacity : 0;
    const std::size_t offset = (bulk_ + skipped) % Ring::bulk_capacity;
    const std::size_t most =
        is_short ? std::min(Ring::longest_short, Ring::capacity - (position_ % Ring::capacity) - Ring::prefix)
                 : std::min(Ring::longest_record, Ring::bulk_capacity - offset);
    broken_ = length == 0 || length > most;
    if (broken_) return;
    rest_ = {is_short ? ring_.bytes_at(position_) : &ring_.bulk[offset], length};
    next_position_ = position_ + (is_short ? Ring::whole_lines(Ring::prefix + length) : Ring::line);
    if (!is_short) next_bulk_ = bulk_ + skipped + Ring::whole_lines(length);
  }

  Ring& ring_;
  std::span<const std::byte> rest_;
  std::uint64_t position_ = 0;
  std::uint64_t next_position_ = 0;
  std::uint64_t published_ = 0;
  std::uint64_t bulk_ = 0;
  std::uint64_t next_bulk_ = 0;
  std::uint64_t bulk_published_ = 0;
  bool broken_ = false;
};

}  // namespace coterie::detail
