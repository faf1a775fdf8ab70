#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <utility>

namespace coterie::detail {

/// Makes and destroys objects of one type on one thread, and keeps some of their memory for the next.
template <class T>
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    while (spare_ != nullptr) ::operator delete(std::exchange(spare_, spare_->next));
  }

  T* make() {
    if (spare_ == nullptr) return new (::operator new(sizeof(T))) T;
    --spares_;
    return new (std::exchange(spare_, spare_->next)) T;
  }

  void destroy(T* object) noexcept {
    std::destroy_at(object);
    if (spares_ == most_spares) return ::operator delete(object);
    ++spares_;
    spare_ = new (object) Spare{spare_};
  }

 private:
  struct Spare {
    Spare* next;
  };

  // Under AddressSanitizer nothing is kept, so that it still sees a use after `destroy`.
#if defined(__SANITIZE_ADDRESS__)
  static constexpr std::size_t most_spares = 0;
#elif defined(__has_feature)
  static constexpr std::size_t most_spares = __has_feature(address_sanitizer) ? 0 : 1024;
#else
  static constexpr std::size_t most_spares = 1024;
#endif

  Spare* spare_ = nullptr;
  std::size_t spares_ = 0;
};

}  // namespace coterie::detail
