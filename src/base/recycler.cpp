#include <coterie/base/recycler.hpp>

#include <bit>

namespace coterie::detail {
namespace {

thread_local BlockCache* block_cache = nullptr;

// Under AddressSanitizer no block is cached, so that the sanitizer still sees a use after `free_block`.
#if defined(__SANITIZE_ADDRESS__)
constexpr std::size_t max_free_blocks = 0;
#elif defined(__has_feature)
constexpr std::size_t max_free_blocks = __has_feature(address_sanitizer) ? 0 : 1024;
#else
constexpr std::size_t max_free_blocks = 1024;
#endif

constexpr std::size_t largest_small = 1024;
/// Enough for any tensor that gets no mapping of its own.
constexpr std::size_t largest_cached = std::size_t{160} << 10U;

struct SizeClass {
  std::size_t index;
  std::size_t bytes;
  std::size_t most_free;
};

/// Small sizes go in steps of 32 bytes, and the others in four steps for each doubling.
SizeClass class_of(std::size_t size) noexcept {
  if (size <= largest_small) [[likely]]
    return {(size + 31) / 32, (size + 31) / 32 * 32, max_free_blocks};
  const std::size_t shift = static_cast<std::size_t>(std::bit_width(size - 1)) - 3;
  const std::size_t steps = ((size - 1) >> shift) + 1;  // from 5 to 8
  return {(4 * shift) + steps - 4, steps << shift, max_free_blocks / 256};
}

}  // namespace

BlockCache::Use::Use(BlockCache& cache) noexcept : outer_(std::exchange(block_cache, &cache)) {}

BlockCache::Use::~Use() { block_cache = outer_; }

BlockCache::~BlockCache() {
  for (FreeList& list : free_lists_) {
    while (list.first != nullptr) ::operator delete(std::exchange(list.first, list.first->next));
  }
}

void* allocate_block(std::size_t size) {
  if (size > largest_cached || max_free_blocks == 0) return ::operator new(size);
  const SizeClass size_class = class_of(size);
  if (block_cache == nullptr || block_cache->free_lists_[size_class.index].first == nullptr)
    return ::operator new(size_class.bytes);
  BlockCache::FreeList& list = block_cache->free_lists_[size_class.index];
  --list.count;
  return std::exchange(list.first, list.first->next);
}

void free_block(void* block, std::size_t size) noexcept {
  if (size == 0 || size > largest_cached || block_cache == nullptr) return ::operator delete(block);
  const SizeClass size_class = class_of(size);
  BlockCache::FreeList& list = block_cache->free_lists_[size_class.index];
  if (list.count == size_class.most_free) return ::operator delete(block);
  ++list.count;
  list.first = new (block) BlockCache::FreeBlock{list.first};
}

}  // namespace coterie::detail
