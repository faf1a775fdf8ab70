#include <coterie/base/recycler.hpp>

namespace coterie::detail {
namespace {

thread_local BlockCache* block_cache = nullptr;

// Under AddressSanitizer nothing is kept, so that it still sees a use after `free_block`.
#if defined(__SANITIZE_ADDRESS__)
constexpr std::size_t most_on_shelf = 0;
#elif defined(__has_feature)
constexpr std::size_t most_on_shelf = __has_feature(address_sanitizer) ? 0 : 1024;
#else
constexpr std::size_t most_on_shelf = 1024;
#endif

}  // namespace

BlockCache::BlockCache() noexcept : outer_(std::exchange(block_cache, this)) {}

BlockCache::~BlockCache() {
  block_cache = outer_;
  for (Shelf& shelf : shelves_) {
    while (shelf.first != nullptr) ::operator delete(std::exchange(shelf.first, shelf.first->next));
  }
}

void* allocate_block(std::size_t size) {
  if (size > BlockCache::largest) return ::operator new(size);
  const std::size_t grains = (size + BlockCache::grain - 1) / BlockCache::grain;
  if (block_cache == nullptr || block_cache->shelves_[grains].first == nullptr) {
    return ::operator new(most_on_shelf == 0 ? size : grains * BlockCache::grain);
  }
  BlockCache::Shelf& shelf = block_cache->shelves_[grains];
  --shelf.count;
  return std::exchange(shelf.first, shelf.first->next);
}

void free_block(void* block, std::size_t size) noexcept {
  if (size == 0 || size > BlockCache::largest || block_cache == nullptr) return ::operator delete(block);
  BlockCache::Shelf& shelf = block_cache->shelves_[(size + BlockCache::grain - 1) / BlockCache::grain];
  if (shelf.count == most_on_shelf) return ::operator delete(block);
  ++shelf.count;
  shelf.first = new (block) BlockCache::Spare{shelf.first};
}

}  // namespace coterie::detail
