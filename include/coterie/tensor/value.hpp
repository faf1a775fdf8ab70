#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/traits.hpp>
#include <coterie/tensor/fields.hpp>
#include <coterie/tensor/value_codec.hpp>

#include <array>
#include <cstring>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace coterie {
namespace detail {

template <class T>
inline constexpr bool is_std_array = false;
template <class T, std::size_t N>
inline constexpr bool is_std_array<std::array<T, N>> = true;

template <class... T>
struct Types {};

/// How a type is encoded.
enum class Form : std::uint8_t {
  refused,
  none,
  number,
  choice,
  text,
  bytes,
  tensor,
  optional,
  variant,
  list,
  map,
  tuple
};

template <class T>
consteval Form form_of() {
  if constexpr (std::is_void_v<T> || std::is_same_v<T, std::monostate>) {
    return Form::none;
  } else if constexpr (std::is_arithmetic_v<T>) {
    return Element<T> ? Form::number : Form::refused;
  } else if constexpr (std::is_enum_v<T>) {
    return Form::choice;
  } else if constexpr (std::is_same_v<T, std::string>) {
    return Form::text;
  } else if constexpr (std::is_same_v<T, std::vector<std::byte>>) {
    return Form::bytes;
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return Form::tensor;
  } else if constexpr (!std::is_default_constructible_v<T>) {
    return Form::refused;
  } else if constexpr (is_instance<T, std::optional>) {
    // Both levels would be written as none.
    constexpr Form inner = form_of<typename T::value_type>();
    return inner != Form::optional && inner != Form::none ? Form::optional : Form::refused;
  } else if constexpr (is_instance<T, std::variant>) {
    return Form::variant;
  } else if constexpr (is_instance<T, std::tuple> || is_instance<T, std::pair> || ListsItsFields<T>) {
    return Form::tuple;
  } else if constexpr (is_std_array<T>) {
    return Form::list;
  } else if constexpr (requires(T all, typename T::value_type one) { all.insert(all.end(), std::move(one)); }) {
    return requires { typename T::mapped_type; } ? Form::map : Form::list;
  } else {
    return PlainStruct<T> ? Form::tuple : Form::refused;
  }
}

/// For a type of `Form::tuple`.
template <class T>
decltype(auto) as_tuple(T& value) {
  using Plain = std::remove_const_t<T>;
  if constexpr (is_instance<Plain, std::tuple> || is_instance<Plain, std::pair>) {
    return (value);
  } else {
    return tie_fields(value);
  }
}

template <template <class...> class List, class... T>
Types<std::remove_cvref_t<T>...> types_in(const List<T...>&);

/// The types that `T` is made of.
template <class T>
consteval auto parts_of() {
  constexpr Form form = form_of<T>();
  if constexpr (form == Form::optional || form == Form::list) {
    return Types<typename T::value_type>();
  } else if constexpr (form == Form::map) {
    return Types<typename T::key_type, typename T::mapped_type>();
  } else if constexpr (form == Form::variant) {
    return decltype(types_in(std::declval<T&>()))();
  } else if constexpr (form == Form::tuple) {
    return decltype(types_in(as_tuple(std::declval<T&>())))();
  } else {
    return Types<>();
  }
}

/// `Outer` are the types that hold this `T`. A type may hold itself, as a tree does.
template <class T, class... Outer>
consteval bool is_value() {
  if constexpr ((std::is_same_v<T, Outer> || ...)) {
    return true;
  } else {
    return []<class... Part>(Types<Part...>) {
      return form_of<T>() != Form::refused && (is_value<Part, T, Outer...>() && ...);
    }(parts_of<T>());
  }
}

/// Makes one short error for a type that cannot travel. The caller then compiles nothing more of it.
template <class T>
consteval bool check_value() {
  static_assert(is_value<T>(),
                "a value is a number, an enum, a std::string or a coterie::Tensor; or a standard container, optional, "
                "variant or tuple of values; or a struct of up to 24 values, or a class with coterie_fields");
  return is_value<T>();
}

template <class T, class... Outer>
void append_signature(std::string& text);

template <class... Outer, class... Part>
void append_signatures(std::string& text, Types<Part...> /*parts*/) {
  [[maybe_unused]] const char* separator = "";
  ((text += std::exchange(separator, ", "), append_signature<Part, Outer...>(text)), ...);
}

template <class T, class... Outer>
void append_signature(std::string& text) {
  constexpr Form form = form_of<T>();
  if constexpr (form == Form::tuple && (std::is_same_v<T, Outer> || ...)) {
    text += "...";
  } else if constexpr (form == Form::choice) {
    append_signature<std::underlying_type_t<T>>(text);
  } else if constexpr (form == Form::number) {
    text += std::is_same_v<T, bool> ? "bool" : to_string(dtype_of<T>);
  } else {
    constexpr std::array names{"",       "none",     "",        "",     "str", "bytes",
                               "tensor", "optional", "variant", "list", "map", "tuple"};
    text += names[static_cast<std::size_t>(form)];
    if constexpr (form >= Form::optional) {
      text += '[';
      append_signatures<T, Outer...>(text, parts_of<T>());
      text += ']';
    }
  }
}

/// The type's name in any language, such as `map[str, list[f64]]`.
template <class T>
const std::string& signature_of() {
  // It is never destroyed, since a call may still be under way at exit.
  static const std::string& signature = *new std::string([] {
    std::string text;
    if constexpr (check_value<T>()) append_signature<T>(text);
    return text;
  }());
  return signature;
}

/// Whether a list of `T` may travel as a tensor.
template <class T>
inline constexpr bool is_plain_number = form_of<T>() == Form::number && !std::is_same_v<T, bool>;

template <class T>
void write_value(Encoder& out, const T& value);

template <class T>
void write_list(Encoder& out, const T& list) {
  using Part = typename T::value_type;
  if constexpr (is_plain_number<Part> && requires { list.data(); }) {
    if (out.try_put_numbers(dtype_of<Part>, std::as_bytes(std::span(list.data(), list.size())))) return;
  }
  out.begin_list(list.size());
  for (const Part& element : list) write_value<Part>(out, element);
  out.end();
}

template <class T>
void write_value(Encoder& out, const T& value) {
  constexpr Form form = form_of<T>();
  if constexpr (form == Form::none) {
    out.put_none();
  } else if constexpr (std::is_same_v<T, bool>) {
    out.put_bool(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    out.put_real(value);
  } else if constexpr (std::is_signed_v<T>) {
    out.put_signed(value);
  } else if constexpr (std::is_unsigned_v<T>) {
    out.put_unsigned(value);
  } else if constexpr (form == Form::choice) {
    write_value(out, static_cast<std::underlying_type_t<T>>(value));
  } else if constexpr (form == Form::text) {
    out.put_text(value);
  } else if constexpr (form == Form::bytes) {
    out.put_bytes(value);
  } else if constexpr (form == Form::tensor) {
    out.put_tensor(value);
  } else if constexpr (form == Form::optional) {
    value ? write_value(out, *value) : out.put_none();
  } else if constexpr (form == Form::variant) {
    out.begin_list(2);
    out.put_unsigned(value.index());
    std::visit([&](const auto& held) { write_value(out, held); }, value);
    out.end();
  } else if constexpr (form == Form::list) {
    write_list(out, value);
  } else if constexpr (form == Form::map) {
    out.begin_map(value.size());
    for (const auto& [key, mapped] : value) {
      write_value(out, key);
      write_value(out, mapped);
    }
    out.end();
  } else {
    std::apply(
        [&](const auto&... fields) {
          out.begin_list(sizeof...(fields));
          (write_value(out, fields), ...);
          out.end();
        },
        as_tuple(value));
  }
}

template <class T>
void read_value(Decoder& in, T& value);

template <class T>
T read_value(Decoder& in) {
  T value{};
  read_value(in, value);
  return value;
}

template <class T>
void read_list(Decoder& in, T& list) {
  using Part = typename T::value_type;
  const auto fill = [&](std::size_t size, auto next) {
    if constexpr (is_std_array<T>) {
      Decoder::expect_size(size, list.size());
      for (Part& element : list) element = next();
    } else {
      list.clear();
      if constexpr (requires { list.reserve(size); }) list.reserve(size);
      for (; size > 0; --size) list.insert(list.end(), next());
    }
  };
  if constexpr (is_plain_number<Part>) {
    if (const auto bytes = in.take_numbers(dtype_of<Part>, sizeof(Part))) {
      const auto* numbers = reinterpret_cast<const Part*>(bytes->data());
      const std::size_t size = bytes->size() / sizeof(Part);
      if constexpr (requires { list.assign(numbers, numbers); }) {
        return static_cast<void>(list.assign(numbers, numbers + size));
      } else {
        return fill(size, [&] { return *numbers++; });
      }
    }
  }
  fill(in.get_list(sizeof(Part)), [&] { return read_value<Part>(in); });
}

template <class T, std::size_t... I>
void read_alternative(Decoder& in, T& variant, std::index_sequence<I...> /*indices*/) {
  in.get_tuple(2);
  const std::uint64_t index = in.get_unsigned(sizeof...(I) - 1);
  ((index == I ? read_value(in, variant.template emplace<I>()) : void()), ...);
}

template <class T>
void read_value(Decoder& in, T& value) {
  constexpr Form form = form_of<T>();
  if constexpr (form == Form::none) {
    in.get_none();
  } else if constexpr (std::is_same_v<T, bool>) {
    value = in.get_bool();
  } else if constexpr (std::is_floating_point_v<T>) {
    value = static_cast<T>(in.get_real());
  } else if constexpr (std::is_signed_v<T>) {
    value = static_cast<T>(in.get_signed(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  } else if constexpr (std::is_unsigned_v<T>) {
    value = static_cast<T>(in.get_unsigned(std::numeric_limits<T>::max()));
  } else if constexpr (form == Form::choice) {
    value = static_cast<T>(read_value<std::underlying_type_t<T>>(in));
  } else if constexpr (form == Form::text) {
    value = in.get_text();
  } else if constexpr (form == Form::bytes) {
    const std::span<const std::byte> bytes = in.get_bytes();
    value.assign(bytes.begin(), bytes.end());
  } else if constexpr (form == Form::tensor) {
    value = in.get_tensor();
  } else if constexpr (form == Form::optional) {
    in.take_none() ? value.reset() : read_value(in, value.emplace());
  } else if constexpr (form == Form::variant) {
    read_alternative(in, value, std::make_index_sequence<std::variant_size_v<T>>());
  } else if constexpr (form == Form::list) {
    read_list(in, value);
  } else if constexpr (form == Form::map) {
    value.clear();
    for (std::size_t left = in.get_map(sizeof(typename T::value_type)); left > 0; --left) {
      auto key = read_value<typename T::key_type>(in);
      value.emplace_hint(value.end(), std::move(key), read_value<typename T::mapped_type>(in));
    }
  } else {
    std::apply(
        [&](auto&... fields) {
          in.get_tuple(sizeof...(fields));
          (read_value(in, fields), ...);
        },
        as_tuple(value));
  }
}

/// Writes `given` as a `T`, to which it converts implicitly.
template <class T, class Given>
void write_as(Encoder& out, const Given& given) {
  if constexpr (std::is_same_v<T, std::string> && std::is_convertible_v<const Given&, std::string_view>) {
    out.put_text(given);
  } else {
    write_value<T>(out, given);
  }
}

/// The type in which a `T` travels: string literals and views go as strings.
template <class T>
using ValueOf = std::conditional_t<std::is_convertible_v<const T&, std::string_view>, std::string, T>;

template <class T>
Tensor encode_value(const T& value, bool lists_in_place) {
  if constexpr (check_value<ValueOf<T>>()) {
    Encoder out(signature_of<ValueOf<T>>(), {}, lists_in_place);
    write_as<ValueOf<T>>(out, value);
    return out.finish();
  }
  return {};
}

/// For the overloads that take a value where a tensor may also stand.
template <class T>
concept NoTensor = !std::is_convertible_v<T, Tensor>;

}  // namespace detail

/// Packs a value into a `u8` tensor, as `send` and `post` do with whatever is no tensor.
///
/// A value is a number, an enum, a `std::string` or a `Tensor`; a standard container, `std::optional`, `std::variant`,
/// pair or tuple of values; or a struct of up to 24 values. Any other class can list its fields, with a member
/// `static auto coterie_fields(auto& self) { return std::tie(self.a_, self.b_); }`.
///
/// Tensors inside are shared and not copied. They stay with the result through `send`, `post`, `put`, `to` and `fetch`,
/// but not through an op or a collective. Throws `invalid_argument` for a value that is nested more than 64 deep.
template <class T>
Tensor encode(const T& value) {
  return detail::encode_value(value, false);
}

/// The value that `encode` packed. Throws `invalid_argument` if it is no `T`, and shows both types.
template <class T>
T decode(const Tensor& encoded) {
  if constexpr (detail::check_value<T>()) {
    detail::Decoder in(encoded, detail::signature_of<T>());
    return detail::read_value<T>(in);
  } else {
    throw Error(Code::internal, "this does not compile");
  }
}

}  // namespace coterie
