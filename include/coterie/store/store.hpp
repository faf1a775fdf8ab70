#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/cluster/device_name.hpp>
#include <coterie/tensor/value.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace coterie {
namespace detail {
struct StoreState;
}

/// How long a key of a `Store` lasts, unless it is erased. Each write of a key decides anew.
enum class KeyLifetime : std::uint8_t {
  store,  ///< As long as the store.
  task,   ///< Until the task that wrote it is lost, replaced or removed.
};

/// Keys with values, and named barriers, which all tasks of a context or of a cluster of peers share. Cheap to copy,
/// and usable from any thread. Keys and values are any bytes: a key up to 1 KiB, and a value up to 8 MiB.
///
/// One task holds it, in memory: a context's client, or the peers' `Session::leader`. Calls take effect there, one at a
/// time. If that task is lost, so is all that it held, and calls throw `unavailable`. A write whose wait is cancelled
/// or fails so may have taken effect.
class Store {
 public:
  Store() = default;
  /// For the library: a context, a session or a kernel's `Call` gives you one.
  explicit Store(std::shared_ptr<const detail::StoreState> state) noexcept : state_(std::move(state)) {}

  /// Throws `resource_exhausted` past `Limits::store_bytes`, as every write does.
  Async<> set(std::string key, std::string value, KeyLifetime lifetime = KeyLifetime::store) const;
  /// Waits until the key is there, and gives its value.
  Async<std::string> get(std::string key) const;
  Async<std::optional<std::string>> try_get(std::string key) const;
  /// Adds to a counter, which begins at zero, and gives the sum. Its value is that number in decimal. Throws
  /// `invalid_argument` if the key holds anything else, and `out_of_range` if the sum does not fit.
  Async<std::int64_t> add(std::string key, std::int64_t amount, KeyLifetime lifetime = KeyLifetime::store) const;
  /// Sets the key only if it has the value `expected` or, for `std::nullopt`, is not there. Says whether it did.
  Async<bool> compare_set(std::string key, std::optional<std::string> expected, std::string value,
                          KeyLifetime lifetime = KeyLifetime::store) const;
  /// Says whether the key was there.
  Async<bool> erase(std::string key) const;
  /// The whole keys under `folder`, at any depth, sorted: for `job` or `job/`, those that begin with `job/`. All keys
  /// for an empty one.
  Async<std::vector<std::string>> list(std::string folder = {}) const;

  /// `set` and `get` for any value that `encode` takes, but for those with tensors.
  template <class T>
  Async<> set_value(std::string key, const T& value, KeyLifetime lifetime = KeyLifetime::store) const {
    return set(std::move(key), to_bytes(detail::encode_value(value, true)), lifetime);
  }
  template <class T>
  Async<T> get_value(std::string key) const {
    return decoded<T>(get(std::move(key)));
  }

  /// Waits until each task that matches `tasks` (names or patterns), or else every worker or peer, waits at the barrier
  /// of that name, which can then be used again. A wait that is cancelled withdraws, or else succeeds if the others
  /// have passed meanwhile. If `within` cancelled it, the error names who was missing. Throws `unavailable` if one of
  /// the tasks is lost, and `invalid_argument` if the callers' lists differ or leave this task out.
  Async<> barrier(std::string name, std::vector<DeviceName> tasks = {}) const;

  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  static std::string to_bytes(const Tensor& encoded);

  template <class T>
  static Async<T> decoded(Async<std::string> stored) {
    const std::string bytes = co_await std::move(stored);
    co_return decode<T>(Tensor::from_bytes(DType::u8, {bytes.size()}, std::as_bytes(std::span(bytes))));
  }

  std::shared_ptr<const detail::StoreState> state_;
};

}  // namespace coterie
