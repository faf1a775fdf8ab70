#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/async.hpp>
#include <coterie/base/promise.hpp>
#include <coterie/base/scope.hpp>

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

namespace coterie {

/// The result of one of several coroutines, and that one's place among them.
template <class T>
struct Completed {
  std::size_t index = 0;
  T value;
};

/// Runs coroutines side by side, and gives their results as they complete. They start at the next call of `next`, on
/// its executor. Destroying it cancels those that have started and not ended. Use it from one coroutine at a time.
template <class T>
class Completions {
 public:
  /// What `next` gives. The error of a coroutine is thrown by reading its `value`.
  using Item = Completed<Result<T>>;

  Completions() = default;
  explicit Completions(std::vector<Async<T>> bodies) : unstarted_(std::move(bodies)), added_(unstarted_.size()) {}

  /// Adds one more, and returns its `Completed::index`.
  std::size_t add(Async<T> body) {
    unstarted_.push_back(std::move(body));
    return added_++;
  }
  /// How many results `next` has yet to give.
  std::size_t size() const noexcept { return added_ - given_; }

  /// The next to complete, or nothing if none is left. Cancelling the wait loses no result, and cancels no coroutine.
  Async<std::optional<Item>> next() {
    if (!scope_) scope_ = std::make_unique<Scope>(co_await asio::this_coro::executor);
    std::size_t index = added_ - unstarted_.size();
    for (Async<T>& body : std::exchange(unstarted_, {})) scope_->spawn(run(arrivals_, index++, std::move(body)));
    while (size() != 0) {
      const detail::Future<> arrived;
      if (std::optional<Item> item = arrivals_->take_or_notify(arrived)) {
        ++given_;
        co_return item;
      }
      co_await arrived.get();
    }
    co_return std::nullopt;
  }

  /// Cancels those that have started, and waits until they have ended. Do that first if they refer to anything of
  /// yours.
  Async<> cancel() {
    if (!scope_) co_return;
    scope_->cancel();
    co_await scope_->join();
  }

 private:
  struct Arrivals {
    std::optional<Item> take_or_notify(const detail::Future<>& arrived) {
      const std::lock_guard lock(mutex);
      if (items.empty()) {
        waiter = arrived.promise();
        return std::nullopt;
      }
      std::optional<Item> item = std::move(items.front());
      items.pop_front();
      return item;
    }

    std::mutex mutex;
    std::deque<Item> items;
    detail::Promise<> waiter;
  };

  static Async<> run(std::shared_ptr<Arrivals> arrivals, std::size_t index, Async<T> body) {
    std::optional<Result<T>> result;
    try {
      if constexpr (std::is_void_v<T>) {
        co_await std::move(body);
        result.emplace(std::monostate());
      } else {
        result.emplace(co_await std::move(body));
      }
    } catch (...) {
      result.emplace(detail::to_error(std::current_exception()));
    }
    const std::lock_guard lock(arrivals->mutex);
    arrivals->items.push_back({index, std::move(*result)});  // NOLINT(bugprone-unchecked-optional-access)
    arrivals->waiter.set();
  }

  std::vector<Async<T>> unstarted_;
  std::size_t added_ = 0;
  std::size_t given_ = 0;
  std::shared_ptr<Arrivals> arrivals_ = std::make_shared<Arrivals>();
  std::unique_ptr<Scope> scope_;
};

namespace detail {

template <class T>
Async<Completed<Stored<T>>> first_success(Completions<T>* bodies) {
  std::optional<Error> first_error;
  while (auto item = co_await bodies->next()) {
    if (item->value) co_return Completed<Stored<T>>{item->index, std::move(item->value).value()};
    if (!first_error) first_error = item->value.error();
  }
  throw first_error.value_or(Error(Code::invalid_argument, "`any` was given nothing to wait for"));
}

}  // namespace detail

/// Runs all of `bodies` side by side, and gives the first that succeeds, once it has cancelled the rest and they have
/// ended. What those gave meanwhile is dropped. If all fail, it throws the first error.
template <class T>
Async<Completed<detail::Stored<T>>> any(std::vector<Async<T>> bodies) {
  Completions<T> running(std::move(bodies));
  co_return co_await finally(detail::first_success(&running), running.cancel());
}

/// `any` for a few bodies of one type.
template <class T, class... More>
Async<Completed<detail::Stored<T>>> any(Async<T> first, More... more) {
  static_assert((std::is_same_v<More, Async<T>> && ...), "the bodies of coterie::any must all give one type");
  std::vector<Async<T>> bodies;
  bodies.push_back(std::move(first));
  (bodies.push_back(std::move(more)), ...);
  return any(std::move(bodies));
}

}  // namespace coterie
