#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <utility>

namespace coterie::detail {

template <class T>
struct ListHook {
  T* previous = nullptr;
  T* next = nullptr;
};

/// An intrusive doubly linked list that does not own its elements. An element with several `ListHook`s can be in
/// several lists, and can leave each in constant time.
template <class T, ListHook<T> T::* Member>
class IntrusiveList {
 public:
  T* front() const noexcept { return first_; }
  static T* after(const T* element) noexcept { return (element->*Member).next; }

  void push_back(T* element) noexcept {
    element->*Member = {last_, nullptr};
    (last_ != nullptr ? (last_->*Member).next : first_) = element;
    last_ = element;
  }

  void erase(T* element) noexcept {
    const ListHook<T> hook = std::exchange(element->*Member, {});
    (hook.previous != nullptr ? (hook.previous->*Member).next : first_) = hook.next;
    (hook.next != nullptr ? (hook.next->*Member).previous : last_) = hook.previous;
  }

 private:
  T* first_ = nullptr;
  T* last_ = nullptr;
};

}  // namespace coterie::detail
