#pragma once

#include <coterie/base/intrusive_list.hpp>
#include <coterie/base/promise.hpp>
#include <coterie/memory/buffer.hpp>

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/checked_mutex.hpp"

namespace coterie::detail {

/// The right to use a caller's memory for the length of one wait. Any thread may `end` it at any moment, without
/// waiting for a loop or a peer: the views that are still in use then move to copies, and the work goes on there.
///
/// A tensor over such a view must never reach a user.
class Lease final : public LoopOwned, public std::enable_shared_from_this<Lease> {
 public:
  static std::shared_ptr<Lease> make() { return std::allocate_shared<Lease>(Recycled<Lease>()); }
  /// Null unless `buffer` is `leased`.
  static Lease* of(const Buffer& buffer) noexcept;

  /// Empty once the lease has ended.
  Buffer view(std::span<const std::byte> memory);
  /// Sets `unused` as soon as no view is left.
  void notify_when_unused(Promise<> unused);
  /// From its return on, the caller's memory is not touched.
  void end() noexcept;
  void abandon() noexcept override { end(); }

 private:
  friend class Buffer;
  friend class LeaseLock;

  /// Follows the `Buffer::Block` of each view.
  struct Entry {
    std::shared_ptr<Lease> lease;
    Buffer::Block* block = nullptr;
    ListHook<Entry> hook{};
  };

  static Entry& entry_of(Buffer::Block* block) noexcept;
  static void forget(Buffer::Block* block) noexcept;
  Buffer view(const Buffer& whole, std::size_t offset, std::size_t size, std::shared_ptr<void> owner);
  Buffer add_view(const std::byte* data, std::size_t size);

  CheckedMutex mutex_;
  IntrusiveList<Entry, &Entry::hook> views_;
  std::vector<Buffer> copies_;
  Promise<> unused_;
  bool ended_ = false;
  /// Whether `end` found no memory for a copy.
  bool lost_ = false;
};

/// Keeps the views of a lease where they are. No view may be made or dropped on this thread meanwhile.
class LeaseLock {
 public:
  /// Does nothing for a null `lease`. Throws `resource_exhausted` if the lease has ended and its bytes were lost.
  explicit LeaseLock(Lease* lease) {
    if (lease != nullptr) [[unlikely]]
      lock(*lease);
  }
  explicit LeaseLock(const Buffer& buffer) : LeaseLock(buffer.leased() ? Lease::of(buffer) : nullptr) {}

 private:
  void lock(Lease& lease);

  std::unique_lock<CheckedMutex> lock_;
};

/// Ends its lease, if it has one, when it is destroyed. It belongs in the frame of the coroutine that waits.
class LeaseHolder {
 public:
  LeaseHolder() = default;
  explicit LeaseHolder(std::shared_ptr<Lease> lease) noexcept : lease_(std::move(lease)) {}
  LeaseHolder(LeaseHolder&&) noexcept = default;
  LeaseHolder& operator=(LeaseHolder&&) = delete;
  ~LeaseHolder() {
    if (lease_) lease_->end();
    if (loop_) loop_->unless_ended([this](auto& owned) { owned.erase(place_); });
  }

  /// Call it before the coroutine suspends. A loop that ends destroys frames in any order, so the frame that owns the
  /// memory may go before this one. The lease then ends before either.
  void end_with_loop_of(const asio::any_io_executor& executor);

  const std::shared_ptr<Lease>& get() const noexcept { return lease_; }

 private:
  std::shared_ptr<Lease> lease_;
  std::shared_ptr<Loop> loop_;
  Loop::Place place_;
};

}  // namespace coterie::detail
