#include <coterie/tensor/buffer.hpp>

#include <coterie/base/error.hpp>

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

constexpr std::size_t smallest_mapping = std::size_t{128} << 10U;
constexpr std::size_t huge_page = std::size_t{2} << 20U;
constexpr std::size_t most_spare_bytes = std::size_t{1} << 30U;
constexpr std::size_t most_spares = 256;
constexpr std::size_t cache_line = 64;

[[noreturn]] void out_of_memory(std::size_t size) {
  throw Error(Code::resource_exhausted, fmt::format("the system has no memory for a tensor of {} bytes", size));
}

/// Eight lengths to each doubling, so that tensors of nearly the same size can use each other's mappings.
std::size_t mapping_length(std::size_t size) {
  const std::size_t step = std::bit_floor(size) / 8;
  return (size + step - 1) / step * step;
}

std::byte* map(std::size_t length) {
  void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) out_of_memory(length);
  if (length >= huge_page) madvise(data, length, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

}  // namespace

Buffer::Buffer(std::size_t size, std::shared_ptr<Allocator> allocator) {
  // Small bytes follow their block in one allocation; those long enough for vector loops start on a cache line.
  const bool mapped = size >= smallest_mapping;
  const std::size_t slack = size >= 4 * cache_line ? cache_line : 0;
  std::size_t room = mapped ? 0 : size + slack;

  if (allocator) allocator->charge(size);
  void* memory = nullptr;
  void* data = nullptr;
  try {
    memory = ::operator new(sizeof(Block) + room, std::nothrow);
    if (memory == nullptr) out_of_memory(size);
    if (mapped) {
      data = allocator ? allocator->take_mapping(mapping_length(size)) : map(mapping_length(size));
    } else {
      data = static_cast<std::byte*>(memory) + sizeof(Block);
      if (slack != 0) std::align(cache_line, size, data, room);
    }
  } catch (...) {
    ::operator delete(memory);
    if (allocator) allocator->refund(size);
    throw;
  }
  block_ = new (memory) Block{.mapped = mapped,
                              .data = static_cast<std::byte*>(data),
                              .size = size,
                              .allocator = std::move(allocator),
                              .owner{}};
}

Buffer Buffer::adopt(void* data, std::size_t size, std::shared_ptr<void> owner) {
  Buffer buffer(0);
  if (size == 0) return buffer;
  buffer.block_->data = static_cast<std::byte*>(data);
  buffer.block_->size = size;
  buffer.block_->owner = std::move(owner);
  return buffer;
}

void Buffer::release(Block* block) noexcept {
  if (block->references.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
  if (block->allocator) block->allocator->refund(block->size);
  if (block->mapped && block->allocator) {
    block->allocator->keep_mapping(block->data, mapping_length(block->size));
  } else if (block->mapped) {
    munmap(block->data, mapping_length(block->size));
  }
  block->~Block();
  ::operator delete(block);
}

void Allocator::charge(std::size_t size) {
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

std::byte* Allocator::take_mapping(std::size_t length) {
  {
    const std::lock_guard lock(mutex_);
    spares_.reserve(most_spares + 1);  // so that `keep_mapping` cannot throw
    // The newest is the likeliest to be in cache still.
    const auto spare =
        std::find_if(spares_.rbegin(), spares_.rend(), [&](const Spare& s) { return s.length == length; });
    if (spare != spares_.rend()) {
      std::byte* data = spare->data;
      spares_.erase(std::next(spare).base());
      spare_bytes_ -= length;
      return data;
    }
    while (budget_ != 0 && !spares_.empty() && bytes_in_use() + spare_bytes_ > budget_) drop_oldest_spare();
  }
  return map(length);
}

void Allocator::keep_mapping(std::byte* data, std::size_t length) noexcept {
  const std::lock_guard lock(mutex_);
  if (!pooling_ || length > most_spare_bytes) {
    munmap(data, length);
    return;
  }
  spares_.push_back({data, length, false});
  spare_bytes_ += length;
  while (spare_bytes_ > most_spare_bytes || spares_.size() > most_spares) drop_oldest_spare();
}

void Allocator::drop_oldest_spare() noexcept {
  munmap(spares_.front().data, spares_.front().length);
  spare_bytes_ -= spares_.front().length;
  spares_.erase(spares_.begin());
}

void Allocator::trim() noexcept {
  const std::lock_guard lock(mutex_);
  while (!spares_.empty() && spares_.front().stale) drop_oldest_spare();
  for (Spare& spare : spares_) spare.stale = true;
}

void Allocator::stop_pooling() noexcept {
  const std::lock_guard lock(mutex_);
  pooling_ = false;
  while (!spares_.empty()) drop_oldest_spare();
}

}  // namespace coterie::detail
