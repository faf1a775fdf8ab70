#include "client/sites.hpp"

#include <fmt/format.h>

namespace coterie::detail {

std::uint32_t Sites::number_in(std::string_view function, CallSite site) {
  // Only a program that keeps making up names for its functions comes to this many.
  constexpr std::size_t most = 1U << 16U;
  Numbers::key_type key(site.file != nullptr ? fmt::format("{}:{}", site.file, site.line) : "", function);
  auto found = numbers_.find(key);
  if (found == numbers_.end()) {
    if (by_number_.size() == most) return 0;
    found = numbers_.emplace(std::move(key), by_number_.size() + 1).first;
    by_number_.emplace_back(found);
  }
  return found->second | (site.after ? after_bit : 0);
}

std::string Sites::text_of(std::uint32_t number) const {
  const std::uint32_t index = (number & ~after_bit) - 1;
  if (index >= by_number_.size()) return {};
  const auto& [line, function] = by_number_[index]->first;
  std::string text = line.empty() ? "" : fmt::format("{} {}", (number & after_bit) != 0 ? "after" : "at", line);
  if (!function.empty()) text += fmt::format("{}in function '{}'", text.empty() ? "" : " ", function);
  return text;
}

}  // namespace coterie::detail
