#include <coterie/tensor/dtype.hpp>

#include <coterie/base/error.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace coterie {
namespace {

using Names = std::array<std::string_view, detail::dtype_count>;
constexpr Names names{"boolean", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64"};
constexpr Names numpy_names{"bool",   "int8",   "int16",   "int32",    "int64",   "uint8",  "uint16",
                            "uint32", "uint64", "float16", "bfloat16", "float32", "float64"};

}  // namespace

std::string_view to_string(DType dtype) noexcept {
  const auto index = static_cast<std::size_t>(dtype);
  return index < names.size() ? names[index] : "an unknown dtype";
}

DType parse_dtype(std::string_view text) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (text == names[i] || text == numpy_names[i]) return static_cast<DType>(i);
  }
  throw Error(Code::invalid_argument, fmt::format("'{}' is no dtype; they are {}", text, fmt::join(names, ", ")));
}

}  // namespace coterie
