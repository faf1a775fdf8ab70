#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Arithmetic on handles. The other side is a handle, a tensor, or a plain number, which takes the handle's dtype. The
// op runs on the device of the first handle, and returns at once.

#include <coterie/client/device.hpp>

#include <optional>

namespace coterie {
namespace detail {

/// A handle as a parameter, which notes the caller's line.
struct Located {
  Located(const Handle& given, CallSite caller = CallSite::here()) noexcept : handle(given), site(caller) {}

  /// Runs `op` where the handle lives, with it as the first input.
  template <class... Args>
  Handle run(std::string_view op, Args&&... args) const {
    return handle.device().run({op, site}, handle, std::forward<Args>(args)...);
  }

  const Handle& handle;
  CallSite site;
};

/// A tensor or a number as a parameter.
struct Constant {
  Constant() = default;
  Constant(const Tensor& given) noexcept : tensor(&given) {}
  template <Element T>
  Constant(T given) : number(attr("value", given)) {}

  const Tensor* tensor = nullptr;
  std::optional<Attribute> number;
};

/// A `Constant` or a handle as a parameter.
struct Operand : Constant {
  using Constant::Constant;
  Operand(const Handle& given) noexcept : handle(&given) {}

  const Handle* handle = nullptr;
};

/// Runs the binary op where `x` lives.
Handle combine(std::string_view op, Located x, const Operand& other);
/// Like `combine`, with `x` as the second input.
Handle combine_reversed(std::string_view op, const Constant& other, Located x);

}  // namespace detail

/// `Neg`.
inline Handle operator-(detail::Located x) { return x.run("Neg"); }

/// `Add`.
inline Handle operator+(detail::Located a, const detail::Operand& b) { return detail::combine("Add", a, b); }
inline Handle operator+(const detail::Constant& a, detail::Located b) { return detail::combine_reversed("Add", a, b); }

/// `Sub`.
inline Handle operator-(detail::Located a, const detail::Operand& b) { return detail::combine("Sub", a, b); }
inline Handle operator-(const detail::Constant& a, detail::Located b) { return detail::combine_reversed("Sub", a, b); }

/// `Mul`.
inline Handle operator*(detail::Located a, const detail::Operand& b) { return detail::combine("Mul", a, b); }
inline Handle operator*(const detail::Constant& a, detail::Located b) { return detail::combine_reversed("Mul", a, b); }

/// `Div`.
inline Handle operator/(detail::Located a, const detail::Operand& b) { return detail::combine("Div", a, b); }
inline Handle operator/(const detail::Constant& a, detail::Located b) { return detail::combine_reversed("Div", a, b); }

namespace detail {

/// The left side of a compound assignment, which notes the caller's line.
struct Assigned {
  Assigned(Handle& given, CallSite caller = CallSite::here()) noexcept : handle(given), site(caller) {}
  Handle& update(std::string_view op, const Operand& other) const {
    return handle = combine(op, {handle, site}, other);
  }

  Handle& handle;
  CallSite site;
};

}  // namespace detail

// These make `a` stand for the result. Its copies keep the value that they had.

/// `a = a + b`.
inline Handle& operator+=(detail::Assigned a, const detail::Operand& b) { return a.update("Add", b); }
/// `a = a - b`.
inline Handle& operator-=(detail::Assigned a, const detail::Operand& b) { return a.update("Sub", b); }
/// `a = a * b`.
inline Handle& operator*=(detail::Assigned a, const detail::Operand& b) { return a.update("Mul", b); }
/// `a = a / b`.
inline Handle& operator/=(detail::Assigned a, const detail::Operand& b) { return a.update("Div", b); }

}  // namespace coterie
