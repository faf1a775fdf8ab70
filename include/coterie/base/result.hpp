#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/error.hpp>

#include <type_traits>
#include <utility>
#include <variant>

namespace coterie {
namespace detail {

/// `T`, or `std::monostate` if `T` is `void`, which cannot be stored.
template <class T>
using Stored = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

}  // namespace detail

/// A value or the `Error` that took its place. Reading the value of a failed result throws that error.
template <class T = void>
class Result {
 public:
  /// `T`, or `std::monostate` for `void`.
  using Value = detail::Stored<T>;

  /// Holds a `failed_precondition` error.
  Result() : Result(Error(Code::failed_precondition, "the result is empty")) {}
  /// Holds a value.
  Result(Value value) : state_(std::in_place_index<0>, std::move(value)) {}
  /// Holds an error.
  Result(const Error& error) : state_(std::in_place_index<1>, error) {}

  /// Whether the result holds a value. The conversion to `bool` tells the same.
  bool has_value() const noexcept { return state_.index() == 0; }
  explicit operator bool() const noexcept { return has_value(); }

  /// The value. Like `*` and `->`, it throws the error if there is none.
  Value& value() & { return checked(*this); }
  const Value& value() const& { return checked(*this); }
  Value value() && { return std::move(checked(*this)); }
  Value& operator*() & { return value(); }
  const Value& operator*() const& { return value(); }
  Value operator*() && { return std::move(checked(*this)); }
  Value* operator->() { return &value(); }
  const Value* operator->() const { return &value(); }

  /// The error. Throws `failed_precondition` if there is a value.
  const Error& error() const& {
    if (has_value()) throw Error(Code::failed_precondition, "the result holds a value, not an error");
    return std::get<1>(state_);
  }
  Error error() const&& { return error(); }

 private:
  template <class Self>
  static auto& checked(Self& self) {
    if (!self.has_value()) throw Error(std::get<1>(self.state_));
    return std::get<0>(self.state_);
  }

  std::variant<Value, Error> state_;
};

}  // namespace coterie
