#include "collective/agreement.hpp"

#include <coterie/collective/reduce.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <string>

#include <fmt/format.h>

#include "collective/kinds.hpp"

namespace coterie::detail {
namespace {

struct Field {
  std::string_view name;
  /// The field's value as text; empty for a member that gave no tensor, and so is not compared.
  std::string (*text)(const CollectiveSpec&);
};

constexpr std::array<Field, 5> fields{{
    {"kind of collective", [](const CollectiveSpec& i) { return std::string(to_string(i.kind)); }},
    {"root", [](const CollectiveSpec& i) { return std::to_string(i.root); }},
    {"reduction", [](const CollectiveSpec& i) { return std::string(to_string(Reduce{i.reduce})); }},
    {"dtype", [](const CollectiveSpec& i) { return std::string(i.has_tensor ? to_string(i.dtype) : ""); }},
    {"shape", [](const CollectiveSpec& i) { return i.has_tensor ? to_string(i.shape) : std::string(); }},
}};

void refuse_differences(std::span<const CollectiveSpec* const> specs, std::span<const DeviceName> members) {
  for (const Field& field : fields) {
    std::vector<std::string> texts;
    std::map<std::string, std::size_t> votes;
    for (const CollectiveSpec* spec : specs) {
      if (!texts.emplace_back(field.text(*spec)).empty()) ++votes[texts.back()];
    }
    if (votes.size() < 2) continue;
    const auto usual = std::ranges::max_element(texts, {}, [&](const std::string& text) { return votes[text]; });
    const auto odd =
        std::ranges::find_if(texts, [&](const std::string& text) { return !text.empty() && text != *usual; });
    const auto odd_rank = static_cast<std::size_t>(odd - texts.begin());
    const auto usual_rank = static_cast<std::size_t>(usual - texts.begin());
    std::string why =
        fmt::format("its {} is {}, but that of {} is {}", field.name, *odd, members[usual_rank].str(), *usual);
    // Ranks that are devices may share a task, so the task alone does not identify one.
    if (members[odd_rank].type()) {
      const auto name = [&](std::size_t rank) { return fmt::format("rank {} ({})", rank, members[rank].str()); };
      const std::string others = votes[*usual] == votes[*odd]
                                     ? name(usual_rank) + " has"
                                     : fmt::format("{} of the {} members have", votes[*usual], specs.size());
      why = fmt::format("{} differs in {}: it has {}, but {} {}", name(odd_rank), field.name, *odd, others, *usual);
    }
    throw Error(Code::invalid_argument, why, members[odd_rank].task_name().str());
  }
}

void check_reduction(Reduce reduce, DType dtype) {
  if (reduce > Reduce::bit_xor) throw Error(Code::invalid_argument, "an unknown reduction");
  if (is_bitwise(reduce) ? dtype <= DType::u64 : dtype != DType::boolean) return;
  throw Error(Code::invalid_argument,
              fmt::format("the dtype {} cannot be reduced by {}", to_string(dtype), to_string(reduce)));
}

void check_lists(std::span<const CollectiveSpec* const> specs, std::span<const DeviceName> members) {
  for (std::size_t rank = 0; rank < specs.size(); ++rank) {
    const std::size_t length = specs[rank]->shape.elements();
    if (length == (specs[0]->kind == CollectiveSpec::Kind::all_to_all_list ? specs.size() : 1)) continue;
    throw Error(Code::invalid_argument, fmt::format("its list has {} tensors, in a group of {}", length, specs.size()),
                members[rank].task_name().str());
  }
}

}  // namespace

const CollectiveSpec& agree(std::span<const CollectiveSpec* const> specs, std::span<const DeviceName> members) {
  const CollectiveSpec& first = *specs.front();
  const bool alike = std::ranges::all_of(specs, [&](const CollectiveSpec* spec) { return *spec == first; });
  if (!alike) refuse_differences(specs, members);
  if (first.kind == CollectiveSpec::Kind::barrier) return first;
  if (traits_of(first).lists) {
    check_lists(specs, members);
    return first;
  }

  const auto root = static_cast<std::size_t>(first.root);
  if (root >= specs.size()) {
    throw Error(Code::invalid_argument, fmt::format("the root is {}, in a group of {}", first.root, specs.size()));
  }
  for (std::uint32_t rank = 0; rank < specs.size(); ++rank) {
    if (specs[rank]->has_tensor || !gives_tensor(first, rank)) continue;
    throw Error(Code::invalid_argument, "its tensor holds nothing", members[rank].task_name().str());
  }
  if (traits_of(first).reduces) check_reduction(Reduce{first.reduce}, first.dtype);
  return *specs[root];
}

}  // namespace coterie::detail
