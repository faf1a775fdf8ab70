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

using Gives = CollectiveSpec::Gives;

struct Field {
  std::string_view name;
  /// The field's value as text; empty for a member that gave no tensor, and so is not compared.
  std::string (*text)(const CollectiveSpec&);
};

constexpr std::array<Field, 6> fields{{
    {"kind of collective", [](const CollectiveSpec& i) { return std::string(to_string(i.kind)); }},
    {"root", [](const CollectiveSpec& i) { return std::to_string(i.root); }},
    {"reduction", [](const CollectiveSpec& i) { return std::string(to_string(Reduce{i.reduce})); }},
    {"dtype", [](const CollectiveSpec& i) { return std::string(i.gives != Gives::nothing ? to_string(i.dtype) : ""); }},
    {"list of counts",
     [](const CollectiveSpec& i) {
       return i.counts == 0 ? std::string("the default") : fmt::format("the one with digest {:x}", i.counts);
     }},
    {"shape", [](const CollectiveSpec& i) { return i.gives == Gives::tensor ? to_string(i.shape) : std::string(); }},
}};

void refuse_differences(std::span<const CollectiveSpec> specs, std::span<const DeviceName> members) {
  for (const Field& field : fields) {
    std::vector<std::string> texts;
    std::map<std::string, std::size_t> votes;
    for (const CollectiveSpec& spec : specs) {
      if (!texts.emplace_back(field.text(spec)).empty()) ++votes[texts.back()];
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
  if (takes(reduce, dtype)) return;
  throw Error(Code::invalid_argument,
              fmt::format("the dtype {} cannot be reduced by {}", to_string(dtype), to_string(reduce)));
}

void check_lists(std::span<const CollectiveSpec> specs, std::span<const DeviceName> members) {
  for (std::size_t rank = 0; rank < specs.size(); ++rank) {
    const std::size_t length = specs[rank].shape.elements();
    if (length == (specs[0].kind == CollectiveSpec::Kind::all_to_all_list ? specs.size() : 1)) continue;
    throw Error(Code::invalid_argument, fmt::format("its list has {} tensors, in a group of {}", length, specs.size()),
                members[rank].task_name().str());
  }
}

void check_refusals(std::span<const CollectiveSpec> specs, const SpecExchange& entries,
                    std::span<const DeviceName> members) {
  for (std::uint32_t rank = 0; rank < specs.size(); ++rank) {
    if (specs[rank].gives != Gives::refusal) continue;
    const std::span<const std::byte> text = entries.data_of(rank);
    throw Error(Code::invalid_argument, std::string(reinterpret_cast<const char*>(text.data()), text.size()),
                members[rank].task_name().str());
  }
}

/// Each entry has its member's counts to send, and then those to receive.
void check_counts(const SpecExchange& entries, std::span<const DeviceName> members) {
  const auto ranks = static_cast<std::uint32_t>(members.size());
  const auto counts_of = [&](std::uint32_t rank) {
    const std::span<const std::byte> data = entries.data_of(rank);
    if (data.size() == 2 * sizeof(std::size_t) * ranks) return reinterpret_cast<const std::size_t*>(data.data());
    throw Error(Code::data_loss, "its table of counts is malformed", members[rank].task_name().str());
  };
  for (std::uint32_t from = 0; from < ranks; ++from) {
    for (std::uint32_t to = 0; to < ranks; ++to) {
      const std::size_t sent = counts_of(from)[to];
      const std::size_t expected = counts_of(to)[ranks + from];
      if (sent == expected) continue;
      throw Error(Code::invalid_argument,
                  fmt::format("its counts send {} elements to {}, which expects {}", sent, members[to].str(), expected),
                  members[from].task_name().str());
    }
  }
}

void check_room(std::span<const CollectiveSpec> specs, const CollectiveSpec& root,
                std::span<const DeviceName> members) {
  for (std::uint32_t rank = 0; rank < specs.size(); ++rank) {
    if (specs[rank].gives != Gives::room) continue;
    const std::size_t needed = rows_for(root.shape, static_cast<std::uint32_t>(specs.size()), rank).count;
    if (specs[rank].shape.elements() >= needed) continue;
    throw Error(Code::invalid_argument, too_short(specs[rank].shape.elements(), needed),
                members[rank].task_name().str());
  }
}

}  // namespace

std::string too_short(std::size_t room, std::size_t needed) {
  return fmt::format("`to` has {} elements, and the result has {}", room, needed);
}

const CollectiveSpec& agree(std::span<const CollectiveSpec> specs, const SpecExchange& entries,
                            std::span<const DeviceName> members) {
  check_refusals(specs, entries, members);
  const CollectiveSpec& first = specs.front();
  const CollectiveSpec& model = specs[std::min(static_cast<std::size_t>(first.root), specs.size() - 1)];
  const auto fits = [&](const CollectiveSpec& spec) {
    if (spec.gives == Gives::tensor || spec.gives == model.gives) return spec == model;
    return spec.kind == model.kind && spec.root == model.root && spec.reduce == model.reduce &&
           (spec.gives == Gives::nothing || spec.dtype == model.dtype);
  };
  if (!std::ranges::all_of(specs, fits)) refuse_differences(specs, members);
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
    if (specs[rank].gives == Gives::tensor || !gives_tensor(first, rank)) continue;
    throw Error(Code::invalid_argument, "its tensor holds nothing", members[rank].task_name().str());
  }
  if (traits_of(first).reduces) check_reduction(Reduce{first.reduce}, first.dtype);
  if (first.counts == Counts::in_entries) check_counts(entries, members);
  check_room(specs, specs[root], members);
  return specs[root];
}

}  // namespace coterie::detail
