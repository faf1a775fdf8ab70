#include <coterie/memory/buffer.hpp>

#include <coterie/base/error.hpp>
#include <coterie/base/recycler.hpp>

#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "base/fork.hpp"
#include "base/own_loop.hpp"
#include "memory/headroom.hpp"
#include "memory/lease.hpp"

namespace coterie::detail {
namespace {

constexpr std::size_t smallest_private_mapping = std::size_t{128} << 10U;
constexpr std::size_t smallest_shared_mapping = std::size_t{32} << 10U;
/// Linux allows a process about 65,000 mappings. Past this many of Coterie's, only the largest buffers get one.
constexpr std::size_t most_mappings = 16'384;
constexpr std::size_t always_mapped = std::size_t{16} << 20U;
constexpr std::size_t max_pooled_mappings = 256;
constexpr std::size_t cache_line = 64;

/// Rounds `size` up to one of eight lengths per doubling, so that tensors of nearly the same size can use each other's
/// mappings.
std::size_t mapping_length(std::size_t size) {
  const std::size_t step = std::bit_floor(size) / 8;
  return (size + step - 1) / step * step;
}

struct LoopMemory final : LoopCache {
  LoopMemory() = default;
  LoopMemory(const LoopMemory&) = delete;
  LoopMemory& operator=(const LoopMemory&) = delete;
  ~LoopMemory() override { allocator->stop_pooling(); }

  bool trim() noexcept override { return allocator->trim() || allocator->bytes_in_use() != 0; }

  const std::shared_ptr<Allocator> allocator = std::make_shared<Allocator>();
};

}  // namespace

std::shared_ptr<Allocator> Allocator::of_this_loop() {
  OwnLoop* loop = OwnLoop::current();
  if (loop == nullptr) return nullptr;
  std::shared_ptr<LoopCache>& cache = loop->cache();
  if (!cache) cache = std::make_shared<LoopMemory>();
  return static_cast<LoopMemory&>(*cache).allocator;
}

Buffer::Buffer(std::size_t size, std::shared_ptr<Allocator> allocator) {
  if (!allocator && size >= smallest_shared_mapping) allocator = Allocator::of_this_loop();
  const bool shared = allocator && allocator->sharing_.load(std::memory_order_relaxed);
  const bool mapped = size >= (shared ? smallest_shared_mapping : smallest_private_mapping) &&
                      (size >= always_mapped || Mapping::count() < most_mappings);
  // A small buffer's bytes follow its `Block` in one allocation, and start on a cache line if they are long enough for
  // vector loops.
  const std::size_t slack = size >= 4 * cache_line ? cache_line : 0;
  std::size_t inline_bytes = mapped ? 0 : size + slack;
  if (allocator) allocator->charge(size);
  std::shared_ptr<Mapping> mapping;
  try {
    if (allocator && !mapped) allocator->keep_headroom(size, true);
    if (mapped)
      mapping = allocator ? allocator->take_mapping(mapping_length(size))
                          : std::make_shared<Mapping>(mapping_length(size), false);
    block_ = new (allocate_block(sizeof(Block) + inline_bytes)) Block;
  } catch (...) {
    if (allocator) allocator->refund(size);
    const Error cause = to_error(std::current_exception());
    throw Error(cause.code(), fmt::format("the system has no memory for a tensor of {} bytes", size));
  }
  block_->inline_bytes = static_cast<std::uint32_t>(inline_bytes);
  void* data = mapped ? static_cast<void*>(mapping->data) : block_ + 1;
  if (!mapped && slack != 0) std::align(cache_line, size, data, inline_bytes);
  block_->data = static_cast<std::byte*>(data);
  block_->size = size;
  block_->allocator = std::move(allocator);
  block_->mapped = mapped;
  block_->pages = mapping.get();
  block_->owner = std::move(mapping);
}

Buffer Buffer::adopt(void* data, std::size_t size, std::shared_ptr<void> owner) {
  Buffer buffer(0);
  if (size == 0) return buffer;
  buffer.block_->data = static_cast<std::byte*>(data);
  buffer.block_->size = size;
  buffer.block_->owner = std::move(owner);
  return buffer;
}

Buffer Buffer::view(std::size_t offset, std::size_t size, std::shared_ptr<void> owner) const {
  if (leased()) return Lease::of(*this)->view(*this, offset, size, std::move(owner));
  Buffer part =
      borrow(data() + offset, size, owner ? std::move(owner) : std::allocate_shared<Buffer>(Recycled<Buffer>(), *this));
  if (size != 0) part.block_->pages = block_->pages;
  return part;
}

Buffer Buffer::on_loan(std::shared_ptr<Pages> pages, std::shared_ptr<Allocator> allocator) {
  const Pages& lent = *pages;
  Buffer buffer = borrow(lent.data, lent.length, std::move(pages));
  allocator->charge(lent.length);
  buffer.block_->allocator = std::move(allocator);
  buffer.block_->pages = &lent;
  return buffer;
}

void Buffer::release(Block* block) noexcept {
  // The only owner can skip the atomic decrement, because nobody else could be making a copy.
  if (block->references.load(std::memory_order_acquire) != 1 &&
      block->references.fetch_sub(1, std::memory_order_acq_rel) != 1)
    return;
  if (block->leased) Lease::forget(block);
  if (block->allocator) block->allocator->refund(block->size);
  if (block->mapped && block->allocator)
    block->allocator->recycle_mapping(std::static_pointer_cast<Mapping>(std::move(block->owner)));
  const std::size_t size = sizeof(Block) + block->inline_bytes;
  block->~Block();
  free_block(block, size);
}

Allocator::Allocator(std::size_t budget, std::size_t largest)
    : budget_(budget), largest_(largest), fork_depth_(fork_depth()) {}

void Allocator::charge(std::size_t size) {
  if (size > largest_) {
    throw Error(Code::resource_exhausted,
                fmt::format("a tensor of {} bytes is larger than the quota tensor_bytes of {}", size, largest_));
  }
  std::size_t before = in_use_.load(std::memory_order_relaxed);
  do {
    if (budget_ != 0 && size > budget_ - before) {
      throw Error(Code::resource_exhausted,
                  fmt::format("a tensor of {} bytes does not fit the memory budget (max_memory) of {}, of which {} "
                              "are in use",
                              size, budget_, before));
    }
  } while (!in_use_.compare_exchange_weak(before, before + size, std::memory_order_relaxed));
}

/// A tensor is refused before the memory is gone, because other allocations cannot fail so well. What is freed is not
/// subtracted, since it may be of no use to the next tensor.
void Allocator::keep_headroom(std::size_t size, bool from_heap) {
  constexpr std::size_t bookkeeping = 512;
  const std::size_t left = until_check_.load(std::memory_order_relaxed);
  if (size < left && bookkeeping < left - size) [[likely]]
    return until_check_.store(left - size - bookkeeping, std::memory_order_relaxed);

  until_check_ = 0;
  const std::size_t in_use = bytes_in_use();
  const auto fits = [&] { return leaves_headroom(size, from_heap, in_use - std::min(in_use, size)); };
  if (!fits() && !(drop_spares() && fits())) throw std::bad_alloc();
  until_check_ = std::size_t{8} << 20U;
  if (from_heap && in_use > peak_) {
    peak_ = in_use;
    ++heap_steps_;
  }
}

bool Allocator::drop_spares() noexcept {
  bool any = false;
  const std::shared_ptr<Allocator> loops =
      OwnLoop::current() != nullptr && OwnLoop::current()->cache() ? of_this_loop() : nullptr;
  for (Allocator* allocator : {this, loops.get()}) {
    if (allocator == nullptr || allocator->fork_depth_ != fork_depth()) continue;
    const std::lock_guard lock(allocator->mutex_);
    any = any || !allocator->pool_.empty();
    while (!allocator->pool_.empty()) allocator->evict_oldest();
  }
  return any;
}

void Allocator::share() noexcept {
  const std::lock_guard lock(mutex_);
  if (budget_ != 0 || sharing_.exchange(true)) return;
  while (!pool_.empty()) evict_oldest();
}

std::shared_ptr<Mapping> Allocator::take_mapping(std::size_t length) {
  if (fork_depth_ != fork_depth()) return std::make_shared<Mapping>(length, false);
  {
    const std::lock_guard lock(mutex_);
    pool_.reserve(max_pooled_mappings + 1);  // so that `recycle_mapping` cannot throw
    // The newest mapping is the likeliest to be in cache still.
    const auto pooled =
        std::find_if(pool_.rbegin(), pool_.rend(), [&](const PooledMapping& s) { return s.mapping->length == length; });
    if (pooled != pool_.rend()) {
      std::shared_ptr<Mapping> mapping = std::move(pooled->mapping);
      pool_.erase(std::next(pooled).base());
      pooled_bytes_ -= length;
      return mapping;
    }
    while (budget_ != 0 && !pool_.empty() && bytes_in_use() + pooled_bytes_ > budget_) evict_oldest();
    most_pooled_bytes_ = most_spare_bytes();
  }
  keep_headroom(length, false);
  try {
    return std::make_shared<Mapping>(length, sharing_);
  } catch (const Error&) {
    if (!drop_spares()) throw;
  }
  return std::make_shared<Mapping>(length, sharing_);
}

void Allocator::recycle_mapping(std::shared_ptr<Mapping> mapping) noexcept {
  if (fork_depth_ != fork_depth()) return;
  const std::lock_guard lock(mutex_);
  if (!pooling_ || mapping->length > most_pooled_bytes_ || mapping->exposed || mapping->forked() ||
      mapping->requested_shareable() != sharing_)
    return;
  pooled_bytes_ += mapping->length;
  pool_.push_back({std::move(mapping), false});
  while (pooled_bytes_ > most_pooled_bytes_ || pool_.size() > max_pooled_mappings) evict_oldest();
}

void Allocator::evict_oldest() noexcept {
  pooled_bytes_ -= pool_.front().mapping->length;
  pool_.erase(pool_.begin());
}

bool Allocator::trim() noexcept {
  if (heap_steps_ >= 4 && bytes_in_use() < peak_ / 2) {
    heap_steps_ = 0;
    peak_ = bytes_in_use();
    release_free_heap();
  }
  const std::lock_guard lock(mutex_);
  while (!pool_.empty() && pool_.front().stale) evict_oldest();
  for (PooledMapping& pooled : pool_) pooled.stale = true;
  return !pool_.empty();
}

void Allocator::stop_pooling() noexcept {
  if (fork_depth_ != fork_depth()) return;
  const std::lock_guard lock(mutex_);
  pooling_ = false;
  while (!pool_.empty()) evict_oldest();
}

}  // namespace coterie::detail
