#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Lets fmt format `Tensor`, `Shape`, `DType`, `DeviceName`, `Error` and `Code`, as their `to_string` or `what` does,
// and with a string's options, such as `{:>20}`. Only fmt's smallest header is included here, and only if there is one.
// A program with a bundled fmt of its own includes that first, or defines COTERIE_NO_FMT.

#include <coterie/base/error.hpp>
#include <coterie/cluster/device_name.hpp>
#include <coterie/tensor/tensor.hpp>

#include <type_traits>

#if !defined(COTERIE_NO_FMT) && !defined(FMT_VERSION)
#if __has_include(<fmt/base.h>)
#include <fmt/base.h>
#elif __has_include(<fmt/core.h>)
#include <fmt/core.h>
#endif
#endif

#if !defined(COTERIE_NO_FMT) && defined(FMT_VERSION)

namespace coterie::detail {

/// `TextFormatter` is not derived from the formatter of strings, because fmt would then quote its values inside a
/// range.
template <class T>
class TextFormatter {
 public:
  template <class Context>
  constexpr auto parse(Context& context) -> decltype(context.begin()) {
    return text_.parse(context);
  }
  template <class Context>
  auto format(const T& value, Context& context) const -> decltype(context.out()) {
    if constexpr (std::is_same_v<T, Error>) {
      return text_.format(fmt::string_view(value.what()), context);
    } else {
      const auto text = coterie::to_string(value);
      return text_.format(fmt::string_view(text.data(), text.size()), context);
    }
  }

 private:
  fmt::formatter<fmt::string_view> text_;
};

}  // namespace coterie::detail

template <>
struct fmt::formatter<coterie::Tensor> : coterie::detail::TextFormatter<coterie::Tensor> {};
template <>
struct fmt::formatter<coterie::Shape> : coterie::detail::TextFormatter<coterie::Shape> {};
template <>
struct fmt::formatter<coterie::DType> : coterie::detail::TextFormatter<coterie::DType> {};
template <>
struct fmt::formatter<coterie::DeviceName> : coterie::detail::TextFormatter<coterie::DeviceName> {};
template <>
struct fmt::formatter<coterie::Error> : coterie::detail::TextFormatter<coterie::Error> {};
template <>
struct fmt::formatter<coterie::Code> : coterie::detail::TextFormatter<coterie::Code> {};

#endif
