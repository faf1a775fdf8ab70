#include <coterie/tensor/attribute.hpp>

#include <array>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

[[noreturn]] void refuse_attribute(const Attribute& attribute, std::string_view wanted) {
  constexpr std::array<std::string_view, std::variant_size_v<AttributeValue>> kinds{
      "a bool",   "an integer", "an integer past 2^63", "a real number",
      "a string", "a dtype",    "a list of integers",   "a list of real numbers"};
  const auto* integer = std::get_if<std::int64_t>(&attribute.value);
  throw Error(Code::invalid_argument,
              fmt::format("attribute '{}' must be {}, but is {}", attribute.name, wanted,
                          integer != nullptr ? std::to_string(*integer) : std::string(kinds[attribute.value.index()])));
}

}  // namespace

bool read_bool(const Attribute& attribute) {
  if (const auto* value = std::get_if<bool>(&attribute.value)) return *value;
  const auto* integer = std::get_if<std::int64_t>(&attribute.value);
  if (integer == nullptr || (*integer != 0 && *integer != 1)) refuse_attribute(attribute, "true or false");
  return *integer == 1;
}

std::int64_t read_signed(const Attribute& attribute, std::int64_t min, std::int64_t max) {
  const auto* value = std::get_if<std::int64_t>(&attribute.value);
  if (value == nullptr) refuse_attribute(attribute, "an integer");
  if (*value < min || *value > max) refuse_attribute(attribute, fmt::format("from {} to {}", min, max));
  return *value;
}

std::uint64_t read_unsigned(const Attribute& attribute, std::uint64_t max) {
  const auto* large = std::get_if<std::uint64_t>(&attribute.value);
  if (large != nullptr && *large <= max) return *large;
  const auto* small = std::get_if<std::int64_t>(&attribute.value);
  if (small != nullptr && *small >= 0 && std::cmp_less_equal(*small, max)) return static_cast<std::uint64_t>(*small);
  refuse_attribute(attribute, fmt::format("an integer from 0 to {}", max));
}

double read_real(const Attribute& attribute) {
  if (const auto* value = std::get_if<double>(&attribute.value)) return *value;
  if (const auto* value = std::get_if<std::int64_t>(&attribute.value)) return static_cast<double>(*value);
  if (const auto* value = std::get_if<std::uint64_t>(&attribute.value)) return static_cast<double>(*value);
  refuse_attribute(attribute, "a number");
}

std::string read_string(const Attribute& attribute) {
  if (const auto* value = std::get_if<std::string>(&attribute.value)) return *value;
  refuse_attribute(attribute, "a string");
}

DType read_dtype(const Attribute& attribute) {
  if (const auto* name = std::get_if<std::string>(&attribute.value)) return parse_dtype(*name);
  const auto* value = std::get_if<DType>(&attribute.value);
  if (value == nullptr || static_cast<std::size_t>(*value) >= dtype_count) refuse_attribute(attribute, "a known dtype");
  return *value;
}

std::vector<std::int64_t> read_integers(const Attribute& attribute) {
  if (const auto* list = std::get_if<std::vector<std::int64_t>>(&attribute.value)) return *list;
  if (const auto* one = std::get_if<std::int64_t>(&attribute.value)) return {*one};
  refuse_attribute(attribute, "a list of integers");
}

std::vector<double> read_reals(const Attribute& attribute) {
  if (const auto* list = std::get_if<std::vector<double>>(&attribute.value)) return *list;
  if (const auto* list = std::get_if<std::vector<std::int64_t>>(&attribute.value)) return {list->begin(), list->end()};
  return {read_real(attribute)};
}

}  // namespace coterie::detail
