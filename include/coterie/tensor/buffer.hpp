#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace coterie::detail {

class Allocator;

/// A counted reference to uninitialised bytes that are aligned for any element. Copies may live on different threads.
class Buffer {
 public:
  Buffer() = default;
  /// Throws `resource_exhausted`. Without an allocator the bytes come from the heap, and count against no budget.
  explicit Buffer(std::size_t size, std::shared_ptr<Allocator> allocator = {});
  Buffer(const Buffer& other) noexcept : block_(other.block_) {
    if (block_ != nullptr) block_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Buffer(Buffer&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~Buffer() {
    if (block_ != nullptr) release(block_);
  }

  /// Takes over memory that `owner` keeps alive.
  static Buffer adopt(void* data, std::size_t size, std::shared_ptr<void> owner);
  /// The same, for memory that must not be written to: the buffer is never `unique`.
  static Buffer borrow(const void* data, std::size_t size, std::shared_ptr<void> owner) {
    Buffer buffer = adopt(const_cast<void*>(data), size, std::move(owner));
    buffer.block_->read_only = true;
    return buffer;
  }

  /// Some of the bytes, which are never `unique`. An `owner` that is given must hold this buffer.
  Buffer view(std::size_t offset, std::size_t size, std::shared_ptr<void> owner = {}) const {
    return borrow(data() + offset, size, owner ? std::move(owner) : std::make_shared<Buffer>(*this));
  }

  explicit operator bool() const noexcept { return block_ != nullptr; }
  std::byte* data() const noexcept { return block_ != nullptr ? block_->data : nullptr; }
  std::size_t size() const noexcept { return block_ != nullptr ? block_->size : 0; }
  /// Whether writing to the bytes can surprise nobody.
  bool unique() const noexcept {
    return block_ != nullptr && !block_->read_only && block_->references.load(std::memory_order_acquire) == 1;
  }

 private:
  struct alignas(std::max_align_t) Block {
    std::atomic<std::uint32_t> references{1};
    bool mapped = false;
    bool read_only = false;
    std::byte* data = nullptr;
    std::size_t size = 0;
    std::shared_ptr<Allocator> allocator;
    std::shared_ptr<void> owner;
  };

  static void release(Block* block) noexcept;

  Block* block_ = nullptr;
};

/// Counts a task's tensor memory against its budget, and keeps large freed mappings for reuse: faulting fresh pages in
/// costs more than receiving them from a socket. Thread-safe.
class Allocator {
 public:
  /// A `budget` of zero means none.
  explicit Allocator(std::size_t budget = 0) : budget_(budget) {}
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  ~Allocator() { stop_pooling(); }

  std::size_t bytes_in_use() const noexcept { return in_use_.load(std::memory_order_relaxed); }

  /// Gives the system the spare mappings that nobody has wanted since the call before.
  void trim() noexcept;
  /// Gives the system every spare mapping, now and from now on: for when nobody is left to call `trim`.
  void stop_pooling() noexcept;

 private:
  friend class Buffer;

  struct Spare {
    std::byte* data;
    std::size_t length;
    bool stale;
  };

  void charge(std::size_t size);
  void refund(std::size_t size) noexcept { in_use_.fetch_sub(size, std::memory_order_relaxed); }
  std::byte* take_mapping(std::size_t length);
  void keep_mapping(std::byte* data, std::size_t length) noexcept;
  void drop_oldest_spare() noexcept;

  const std::size_t budget_;
  std::atomic<std::size_t> in_use_{0};
  std::mutex mutex_;
  std::vector<Spare> spares_;  // oldest first
  std::size_t spare_bytes_ = 0;
  bool pooling_ = true;
};

}  // namespace coterie::detail
