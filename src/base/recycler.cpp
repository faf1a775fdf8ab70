#include <coterie/base/recycler.hpp>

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

}  // namespace

BlockCache::Use::Use(BlockCache& cache) noexcept : outer_(std::exchange(block_cache, &cache)) {}

BlockCache::Use::~Use() { block_cache = outer_; }

BlockCache::~BlockCache() {
  for (FreeList& list : free_lists_) {
    while (list.first != nullptr) ::operator delete(std::exchange(list.first, list.first->next));
  }
}

void* allocate_block(std::size_t size) {
  if (size > BlockCache::largest) return ::operator new(size);
  const std::size_t size_class = (size + BlockCache::size_step - 1) / BlockCache::size_step;
  if (block_cache == nullptr || block_cache->free_lists_[size_class].first == nullptr) {
    return ::operator new(max_free_blocks == 0 ? size : size_class * BlockCache::size_step);
  }
  BlockCache::FreeList& list = block_cache->free_lists_[size_class];
  --list.count;
  return std::exchange(list.first, list.first->next);
}

void free_block(void* block, std::size_t size) noexcept {
  if (size == 0 || size > BlockCache::largest || block_cache == nullptr) return ::operator delete(block);
  BlockCache::FreeList& list = block_cache->free_lists_[(size + BlockCache::size_step - 1) / BlockCache::size_step];
  if (list.count == max_free_blocks) return ::operator delete(block);
  ++list.count;
  list.first = new (block) BlockCache::FreeBlock{list.first};
}

}  // namespace coterie::detail
