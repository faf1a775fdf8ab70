#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <new>
#include <utility>
#include <vector>

namespace coterie::detail {

/// Allocates blocks for hot paths. A thread that runs one of Coterie's own loops caches some of the blocks that
/// it frees, so a steady stream of messages never reaches `malloc`. Any thread may free any block.
void* allocate_block(std::size_t size);
void free_block(void* block, std::size_t size) noexcept;

/// Freed blocks, for one thread at a time.
class BlockCache {
 public:
  /// While it exists, this thread allocates from `cache` and frees into it.
  class Use {
   public:
    explicit Use(BlockCache& cache) noexcept;
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    BlockCache* outer_;
  };

  BlockCache() = default;
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;
  ~BlockCache();

 private:
  friend void* allocate_block(std::size_t size);
  friend void free_block(void* block, std::size_t size) noexcept;

  struct FreeBlock {
    FreeBlock* next;
  };
  struct FreeList {
    FreeBlock* first = nullptr;
    std::size_t count = 0;
  };

  std::array<FreeList, 64> free_lists_{};
};

/// An allocator for the standard containers that uses `allocate_block`.
template <class T>
struct Recycled {
  using value_type = T;

  Recycled() = default;
  template <class U>
  Recycled(const Recycled<U>& /*other*/) noexcept {}

  // NOLINTBEGIN(bugprone-sizeof-expression): a container's elements may be pointers.
  T* allocate(std::size_t count) { return static_cast<T*>(allocate_block(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) noexcept { free_block(static_cast<void*>(block), count * sizeof(T)); }
  // NOLINTEND(bugprone-sizeof-expression)

  friend bool operator==(const Recycled& /*a*/, const Recycled& /*b*/) noexcept { return true; }
};

template <class T>
using List = std::vector<T, Recycled<T>>;

template <class Key, class T>
using RecycledMap = std::map<Key, T, std::less<>, Recycled<std::pair<const Key, T>>>;

}  // namespace coterie::detail
