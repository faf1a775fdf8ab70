#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

namespace coterie::detail {

/// A vector of plain values that holds up to `N` of them without allocating.
template <class T, std::size_t N>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallVector() = default;
  SmallVector(const SmallVector& other) : inline_(other.inline_), size_(other.size_), capacity_(other.capacity_) {
    if (!other.heap_) return;
    heap_ = std::make_unique<T[]>(capacity_);
    std::copy_n(other.heap_.get(), size_, heap_.get());
  }
  SmallVector(SmallVector&& other) noexcept
      : inline_(other.inline_),
        heap_(std::move(other.heap_)),
        size_(std::exchange(other.size_, 0)),
        capacity_(std::exchange(other.capacity_, N)) {}
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) *this = SmallVector(other);
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    inline_ = other.inline_;
    heap_ = std::move(other.heap_);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, N);
    return *this;
  }
  ~SmallVector() = default;

  void push_back(T value) {
    if (size_ == capacity_) grow();
    data()[size_++] = value;
  }
  void clear() noexcept { size_ = 0; }
  template <class Predicate>
  void erase_if(Predicate predicate) {
    size_ = static_cast<std::uint32_t>(std::remove_if(begin(), end(), predicate) - begin());
  }

  std::size_t size() const noexcept { return size_; }
  bool empty() const noexcept { return size_ == 0; }
  T* data() noexcept { return heap_ ? heap_.get() : inline_.data(); }
  const T* data() const noexcept { return heap_ ? heap_.get() : inline_.data(); }
  T* begin() noexcept { return data(); }
  T* end() noexcept { return data() + size_; }
  const T* begin() const noexcept { return data(); }
  const T* end() const noexcept { return data() + size_; }
  T& operator[](std::size_t i) noexcept { return data()[i]; }
  const T& operator[](std::size_t i) const noexcept { return data()[i]; }

  friend bool operator==(const SmallVector& a, const SmallVector& b) noexcept {
    // The predicate keeps `std::equal` from calling `memcmp`, which is slower for so few elements.
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const T& x, const T& y) { return x == y; });
  }

 private:
  [[gnu::noinline]] void grow() {
    auto larger = std::make_unique<T[]>(std::size_t{capacity_} * 2);
    std::copy_n(data(), size_, larger.get());
    heap_ = std::move(larger);
    capacity_ *= 2;
  }

  std::array<T, N> inline_{};
  std::unique_ptr<T[]> heap_;
  std::uint32_t size_ = 0;
  std::uint32_t capacity_ = N;
};

}  // namespace coterie::detail
