#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>

#include <memory>

namespace coterie {
namespace detail {
class Children;
}

/// Owns coroutines that run beside their parent. They take turns on one strand of `executor`, and the first to throw
/// cancels the rest. Every call may come from any thread. Destroying a scope cancels without waiting, so `join` first
/// if the children refer to anything of the parent's.
class Scope {
 public:
  /// In a coroutine, `executor` is usually `co_await asio::this_coro::executor`.
  explicit Scope(const asio::any_io_executor& executor);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  /// Starts `child` soon. Even in a cancelled scope the child runs up to its first wait, so that its clean-up is in
  /// place.
  void spawn(Async<> child);
  /// Cancels the children, present and later. A child that ends by being cancelled has not failed.
  void cancel();
  /// Waits until no child is left, then throws what the first one threw. Cancelling the wait cancels the children,
  /// waits for them all the same, and then throws `cancelled` if one was cut short.
  Async<> join();

 private:
  std::shared_ptr<detail::Children> children_;
};

}  // namespace coterie
