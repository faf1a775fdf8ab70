#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <utility>

namespace coterie::detail {

/// Makes and destroys objects of one type on one thread, and keeps some of their memory for reuse.
template <class T>
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    while (free_list_ != nullptr) ::operator delete(std::exchange(free_list_, free_list_->next));
  }

  T* make() {
    if (free_list_ == nullptr) return new (::operator new(sizeof(T))) T;
    --free_count_;
    return new (std::exchange(free_list_, free_list_->next)) T;
  }

  void destroy(T* object) noexcept {
    std::destroy_at(object);
    if (free_count_ == max_free_blocks) return ::operator delete(object);
    ++free_count_;
    free_list_ = new (object) FreeBlock{free_list_};
  }

 private:
  struct FreeBlock {
    FreeBlock* next;
  };

  // Under AddressSanitizer no block is cached, so that the sanitizer still sees a use after `destroy`.
#if defined(__SANITIZE_ADDRESS__)
  static constexpr std::size_t max_free_blocks = 0;
#elif defined(__has_feature)
  static constexpr std::size_t max_free_blocks = __has_feature(address_sanitizer) ? 0 : 1024;
#else
  static constexpr std::size_t max_free_blocks = 1024;
#endif

  FreeBlock* free_list_ = nullptr;
  std::size_t free_count_ = 0;
};

}  // namespace coterie::detail
