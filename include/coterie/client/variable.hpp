#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/client/device.hpp>

#include <string>
#include <string_view>

namespace coterie {

/// A tensor that stays on one device and can be changed. Its ops run there, and take effect in the order in which the
/// context issued them, also from inside functions; one that fails or is cancelled lets the next run. None of the calls
/// waits. Cheap to copy, and usable from any thread. Dropping it leaves the variable: see `Device::drop_resource`.
class Variable {
 public:
  Variable() = default;

  /// The value at this point of the order. It never changes afterwards.
  Handle read() const;
  /// Replaces the value with one of the same dtype. The result is a handle to wait on.
  Handle assign(const Handle& value) const;
  Handle assign(const Tensor& value) const;
  /// Adds a value of the same dtype that broadcasts to the variable's shape; atomically, if clients share it.
  Handle add(const Handle& delta) const;
  Handle add(const Tensor& delta) const;

  /// Its name, device and lifetime, which together tell it from other variables.
  std::string name() const { return name_; }
  Device device() const { return device_; }
  Lifetime lifetime() const noexcept { return lifetime_; }

  explicit operator bool() const noexcept { return static_cast<bool>(device_); }

 private:
  friend class Device;

  Handle issue(std::string_view op, detail::Arguments::Input input) const;

  Device device_;
  std::string name_;
  Lifetime lifetime_ = Lifetime::context;
  /// The op that created the variable, if this object issued it. Later ops wait for it, and so report why it failed.
  Handle made_;
};

}  // namespace coterie
