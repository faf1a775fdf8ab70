#include "memory/lease.hpp"

#include <cstring>

namespace coterie::detail {

Lease::Entry& Lease::entry_of(Buffer::Block* block) noexcept {
  return *std::launder(reinterpret_cast<Entry*>(block + 1));
}

Lease* Lease::of(const Buffer& buffer) noexcept {
  return buffer.leased() ? entry_of(buffer.block_).lease.get() : nullptr;
}

Buffer Lease::add_view(const std::byte* data, std::size_t size) {
  Buffer buffer;
  buffer.block_ = new (allocate_block(sizeof(Buffer::Block) + sizeof(Entry))) Buffer::Block;
  Buffer::Block& block = *buffer.block_;
  block.read_only = block.leased = true;
  block.inline_bytes = sizeof(Entry);
  block.data = const_cast<std::byte*>(data);  // NOLINT(cppcoreguidelines-pro-type-const-cast): users know which it is
  block.size = size;
  views_.push_back(new (&block + 1) Entry{shared_from_this(), &block});
  return buffer;
}

Buffer Lease::view(std::span<const std::byte> memory) {
  const std::lock_guard lock(mutex_);
  return ended_ ? Buffer() : add_view(memory.data(), memory.size());
}

/// The part does not keep `whole` alive, so that `end` copies only what is still wanted.
Buffer Lease::view(const Buffer& whole, std::size_t offset, std::size_t size, std::shared_ptr<void> owner) {
  const LeaseLock lock(this);
  Buffer part = add_view(whole.data() + offset, size);
  part.block_->owner = std::move(owner);
  return part;
}

void Lease::forget(Buffer::Block* block) noexcept {
  Entry& entry = entry_of(block);
  const std::shared_ptr<Lease> lease = std::move(entry.lease);
  Promise<> unused;
  {
    const std::lock_guard lock(lease->mutex_);
    lease->views_.erase(&entry);
    if (lease->views_.front() == nullptr) unused = std::move(lease->unused_);
  }
  std::destroy_at(&entry);
  unused.set();
}

void Lease::notify_when_unused(Promise<> unused) {
  {
    const std::lock_guard lock(mutex_);
    if (views_.front() != nullptr) {
      unused_ = std::move(unused);
      return;
    }
  }
  unused.set();
}

void Lease::end() noexcept {
  const std::lock_guard lock(mutex_);
  if (std::exchange(ended_, true)) return;
  try {
    for (Entry* view = views_.front(); view != nullptr; view = view->hook.next) {
      Buffer::Block& block = *view->block;
      if (block.size == 0) continue;
      std::byte* copy = copies_.emplace_back(block.size).data();
      std::memcpy(copy, block.data, block.size);
      block.data = copy;
    }
  } catch (const std::exception&) {
    lost_ = true;
    copies_.clear();
  }
}

void LeaseHolder::end_with_loop_of(const asio::any_io_executor& executor) {
  if (!lease_ || loop_) return;
  std::shared_ptr<Loop> loop = Loop::of(executor);
  if (loop->unless_ended([this](auto& owned) { place_ = owned.insert(owned.end(), lease_); })) loop_ = std::move(loop);
}

void LeaseLock::lock(Lease& lease) {
  lock_ = std::unique_lock(lease.mutex_);
  if (!lease.lost_) return;
  throw Error(Code::resource_exhausted, "a wait ended early, and there was no memory for a copy of the caller's data");
}

}  // namespace coterie::detail
