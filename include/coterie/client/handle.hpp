#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/tensor/tensor.hpp>

#include <memory>
#include <utility>

namespace coterie {

class Device;

namespace detail {
struct HandleState;
struct ClientAccess;
}  // namespace detail

/// A tensor on some device, which may not have been computed yet. Copies share it, and may be used from any thread.
/// Dropping the last one frees the tensor, and neither blocks nor throws, even after the context or its loop has ended.
class Handle {
 public:
  Handle() = default;

  /// The value, or the error of the first op that failed on the way to it. Cancelling ends the wait, not the op.
  Async<Tensor> fetch() const;
  /// Waits like `fetch`, but does not transfer the value.
  Async<> ready() const;
  /// The value's dtype. It waits like `ready`, and transfers no element.
  Async<DType> dtype() const;
  /// The value's shape, in the same way.
  Async<Shape> shape() const;
  /// A copy on `device`, sent straight from where this one lives. It returns at once.
  Handle to(const Device& device) const;
  /// Where the tensor lives, or will.
  Device device() const;

  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  friend struct detail::ClientAccess;

  std::shared_ptr<detail::HandleState> state_;
};

/// An argument of `Device::run` that holds the op back until `handle` exists, and fails it if that fails.
struct After {
  /// What the op waits for. It is no input, and its value is not copied.
  Handle handle;
};

/// Orders side effects: see `After`.
inline After after(Handle handle) { return {std::move(handle)}; }

}  // namespace coterie
