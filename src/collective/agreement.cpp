#include "collective/agreement.hpp"

#include <coterie/collective/reduce.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <string>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

struct Field {
  std::string_view name;
  /// Empty for a member that has no say in it.
  std::string (*text)(const Intent&);
};

constexpr std::array<Field, 5> fields{{
    {"kind of collective", [](const Intent& i) { return std::string(to_string(i.kind)); }},
    {"root", [](const Intent& i) { return std::to_string(i.root); }},
    {"reduction", [](const Intent& i) { return std::string(to_string(Reduce{i.reduce})); }},
    {"dtype", [](const Intent& i) { return std::string(i.has_tensor ? to_string(i.dtype) : ""); }},
    {"shape", [](const Intent& i) { return i.has_tensor ? to_string(i.shape) : std::string(); }},
}};

void refuse_differences(std::span<const Intent* const> intents, std::span<const DeviceName> tasks) {
  for (const Field& field : fields) {
    std::vector<std::string> texts;
    std::map<std::string, std::size_t> votes;
    for (const Intent* intent : intents) {
      if (!texts.emplace_back(field.text(*intent)).empty()) ++votes[texts.back()];
    }
    if (votes.size() < 2) continue;
    const auto usual = std::ranges::max_element(texts, {}, [&](const std::string& text) { return votes[text]; });
    const auto odd =
        std::ranges::find_if(texts, [&](const std::string& text) { return !text.empty() && text != *usual; });
    throw Error(Code::invalid_argument,
                fmt::format("its {} is {}, but that of {} is {}", field.name, *odd,
                            tasks[static_cast<std::size_t>(usual - texts.begin())].str(), *usual),
                tasks[static_cast<std::size_t>(odd - texts.begin())].str());
  }
}

}  // namespace

std::string_view to_string(Intent::Kind kind) noexcept {
  constexpr std::array<std::string_view, 6> names{"barrier",    "all_reduce",     "broadcast",
                                                  "all_gather", "reduce_scatter", "all_to_all"};
  return names[static_cast<std::size_t>(kind)];
}

const Intent& agree(std::span<const Intent* const> intents, std::span<const DeviceName> tasks) {
  const Intent& first = *intents.front();
  const bool alike = std::ranges::all_of(intents, [&](const Intent* intent) { return *intent == first; });
  if (!alike) refuse_differences(intents, tasks);
  if (first.kind == Intent::Kind::barrier) return first;

  const auto root = static_cast<std::size_t>(first.root);
  if (root >= intents.size()) {
    throw Error(Code::invalid_argument, fmt::format("the root is {}, in a group of {}", first.root, intents.size()));
  }
  for (std::size_t rank = 0; rank < intents.size(); ++rank) {
    if (intents[rank]->has_tensor || (first.kind == Intent::Kind::broadcast && rank != root)) continue;
    throw Error(Code::invalid_argument, "its tensor holds nothing", tasks[rank].str());
  }
  if (first.kind == Intent::Kind::all_reduce || first.kind == Intent::Kind::reduce_scatter) {
    if (Reduce{first.reduce} > Reduce::mean) throw Error(Code::invalid_argument, "an unknown reduction");
    if (first.dtype == DType::boolean) throw Error(Code::invalid_argument, "the dtype boolean cannot be reduced");
  }
  return *intents[root];
}

}  // namespace coterie::detail
