#include "client/member.hpp"

#include <coterie/kernel/op.hpp>

#include <algorithm>
#include <cctype>
#include <numeric>

#include <fmt/format.h>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

/// The Levenshtein distance, with case ignored.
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

OpTable::OpTable(const std::vector<OpSignature>& ops, std::uint16_t device) : of_cpus_(device == 0) {
  for (std::uint32_t number = 0; number < ops.size(); ++number) {
    if (ops[number].device != device || ops[number].outputs > Op::any_number) continue;
    ops_.push_back(ops[number]);
    numbers_.push_back(number);
  }
  for (std::uint32_t place = 0; place < ops_.size(); ++place) places_.emplace(ops_[place].name, place);
}

std::uint32_t OpTable::place_of(std::string_view name, std::string_view kind, const DeviceName& place) const {
  if (const auto found = places_.find(name); found != places_.end()) return found->second;
  constexpr std::size_t compared = 64;
  const bool wants_procedure = kind == "procedure";
  const auto nearest = std::ranges::min_element(ops_, {}, [&](const OpSignature& known) {
    return std::pair(known.signature.has_value() != wants_procedure,
                     edit_distance(name.substr(0, compared), known.name));
  });
  const bool has_any = nearest != ops_.end() && nearest->signature.has_value() == wants_procedure;
  const std::string hint = has_any ? fmt::format("the nearest is '{}'", nearest->name) : "it has none";
  throw Error(Code::not_found, fmt::format("{} has no such {}; {}", of_cpus_ ? "the task" : place.str(), kind, hint),
              place.task_name().str(), std::string(name));
}

std::uint32_t OpTable::find_procedure(std::string_view name, std::string_view signature, const DeviceName& task) const {
  const std::uint32_t place = place_of(name, "procedure", task);
  const std::optional<std::string>& known = ops_[place].signature;
  if (known && (signature.empty() || known->empty() || *known == signature)) return numbers_[place];
  throw Error(Code::invalid_argument,
              known ? fmt::format("the caller's signature is {}, but the worker's is {}", signature, plain_text(*known))
                    : "it is an op and no procedure: use run",
              task.str(), std::string(name));
}

OpTable::Entry OpTable::find(std::string_view op, std::size_t inputs, const DeviceName& place) const {
  const std::uint32_t found = place_of(op, "op", place);
  const OpSignature& signature = ops_[found];
  if (signature.signature)
    throw Error(Code::invalid_argument, "it is a procedure and no op: use call", place.task_name().str(),
                std::string(op));
  if (inputs < signature.min_inputs || inputs > signature.max_inputs) {
    throw Error(Code::invalid_argument,
                fmt::format("the op takes {}, but was given {}", describe_inputs(signature), inputs),
                place.task_name().str(), std::string(op));
  }
  return {numbers_[found], signature.outputs};
}

}  // namespace coterie::detail
