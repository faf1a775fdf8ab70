#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace coterie::detail {

/// A handler that need not be copyable, and that is kept without allocating if it is small.
class Task {
 public:
  template <class F>
  explicit Task(F f) {
    if constexpr (sizeof(F) <= sizeof room_ && alignof(F) <= alignof(void*) && std::is_move_constructible_v<F>) {
      hold(std::move(f));
    } else {
      hold([boxed = std::make_unique<F>(std::move(f))] { std::move (*boxed)(); });
    }
  }
  Task(Task&& other) noexcept : act_(std::exchange(other.act_, nullptr)) {
    if (act_ != nullptr) act_(Action::move, other.room_.data(), room_.data());
  }
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (act_ != nullptr) act_(Action::destroy, room_.data(), nullptr);
  }

  void operator()() { act_(Action::call, room_.data(), nullptr); }

 private:
  enum class Action : unsigned char { call, move, destroy };

  template <class F>
  void hold(F f) {
    new (room_.data()) F(std::move(f));
    act_ = [](Action action, void* held, void* to) {
      F& function = *std::launder(static_cast<F*>(held));
      if (action == Action::call) return static_cast<void>(std::move(function)());
      if (action == Action::move) new (to) F(std::move(function));
      std::destroy_at(&function);  // NOLINT(bugprone-use-after-move)
    };
  }

  alignas(void*) std::array<std::byte, 56> room_;
  void (*act_)(Action, void*, void*) = nullptr;
};

}  // namespace coterie::detail
