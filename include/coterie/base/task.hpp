#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace coterie::detail {

/// A move-only, type-erased handler. A small one is stored inline, without an allocation.
class Task {
 public:
  template <class F>
  explicit Task(F f) {
    if constexpr (sizeof(F) <= sizeof storage_ && alignof(F) <= alignof(void*) && std::is_move_constructible_v<F>) {
      hold(std::move(f));
    } else {
      hold([boxed = std::make_unique<F>(std::move(f))] { std::move (*boxed)(); });
    }
  }
  Task(Task&& other) noexcept : dispatch_(std::exchange(other.dispatch_, nullptr)) {
    if (dispatch_ != nullptr) dispatch_(Action::move, other.storage_.data(), storage_.data());
  }
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (dispatch_ != nullptr) dispatch_(Action::destroy, storage_.data(), nullptr);
  }

  void operator()() { dispatch_(Action::call, storage_.data(), nullptr); }

 private:
  enum class Action : unsigned char { call, move, destroy };

  template <class F>
  void hold(F f) {
    new (storage_.data()) F(std::move(f));
    dispatch_ = [](Action action, void* held, void* to) {
      F& function = *std::launder(static_cast<F*>(held));
      if (action == Action::call) return static_cast<void>(std::move(function)());
      if (action == Action::move) new (to) F(std::move(function));
      std::destroy_at(&function);  // NOLINT(bugprone-use-after-move)
    };
  }

  alignas(void*) std::array<std::byte, 56> storage_;
  void (*dispatch_)(Action, void*, void*) = nullptr;
};

}  // namespace coterie::detail
