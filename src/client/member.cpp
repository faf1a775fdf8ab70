#include <coterie/client/member.hpp>

#include <coterie/kernel/op.hpp>

#include <algorithm>
#include <cctype>
#include <numeric>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

/// Levenshtein's, with case ignored.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  const auto lower = [](char c) { return std::tolower(static_cast<unsigned char>(c)); };
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char c : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replace = diagonal + (lower(c) != lower(b[j - 1]) ? 1 : 0);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

std::string describe_inputs(const OpSignature& op) {
  if (op.min_inputs == op.max_inputs) return fmt::format("{} input{}", op.min_inputs, op.min_inputs == 1 ? "" : "s");
  return fmt::format("{} to {} inputs", op.min_inputs, op.max_inputs);
}

}  // namespace

OpTable::OpTable(std::vector<OpSignature> ops) : ops_(std::move(ops)) {
  for (std::uint32_t number = 0; number < ops_.size(); ++number) {
    if (ops_[number].outputs <= Op::any_number) numbers_.emplace(ops_[number].name, number);
  }
}

OpTable::Entry OpTable::find(std::string_view op, std::size_t inputs, const DeviceName& task) const {
  const auto found = numbers_.find(op);
  if (found == numbers_.end()) {
    constexpr std::size_t compared = 64;
    const auto nearest = std::ranges::min_element(
        ops_, {}, [&](const OpSignature& known) { return edit_distance(op.substr(0, compared), known.name); });
    const std::string hint = nearest != ops_.end() ? fmt::format("the nearest is '{}'", nearest->name) : "it has none";
    throw Error(Code::not_found, "the task has no such op; " + hint, task.str(), std::string(op));
  }
  const OpSignature& signature = ops_[found->second];
  if (inputs < signature.min_inputs || inputs > signature.max_inputs) {
    throw Error(Code::invalid_argument,
                fmt::format("the op takes {}, but was given {}", describe_inputs(signature), inputs), task.str(),
                std::string(op));
  }
  return {found->second, signature.outputs};
}

}  // namespace coterie::detail
