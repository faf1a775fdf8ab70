#include <coterie/collective/reduce.hpp>

#include <array>

namespace coterie {

std::string_view to_string(Reduce reduce) noexcept {
  constexpr std::array<std::string_view, 8> names{"sum",  "product", "min",    "max",
                                                  "mean", "bit_and", "bit_or", "bit_xor"};
  const auto number = static_cast<std::size_t>(reduce);
  return number < names.size() ? names[number] : "unknown";
}

}  // namespace coterie
