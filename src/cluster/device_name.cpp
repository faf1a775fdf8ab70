#include <coterie/cluster/device_name.hpp>

#include <algorithm>
#include <limits>
#include <ostream>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/text.hpp"

namespace coterie {
namespace {

constexpr std::size_t longest_word = 255;
constexpr std::string_view word_rule = "a letter and then at most 254 letters, digits, '_' or '-'";

bool is_word(std::string_view text) {
  return !text.empty() && text.size() <= longest_word && detail::is_letter(text.front()) &&
         std::all_of(text.begin(), text.end(),
                     [](char c) { return detail::is_letter(c) || detail::is_digit(c) || c == '_' || c == '-'; });
}

void check_word(std::string_view what, std::string_view word) {
  if (is_word(word)) return;
  throw Error(Code::invalid_argument, fmt::format("{} {} must be {}", what, detail::quote(word), word_rule));
}

void check_number(std::string_view what, int number) {
  if (number < 0) throw Error(Code::invalid_argument, fmt::format("{} {} is negative", what, number));
}

/// Reads a device name token by token, and remembers where the last token began, for error messages.
class Reader {
 public:
  explicit Reader(std::string_view text) : text_(text) {}

  bool at_end() const { return next_ == text_.size(); }

  bool skip(char separator) {
    if (at_end() || text_[next_] != separator) return false;
    ++next_;
    return true;
  }

  void expect(char separator) {
    mark_ = next_;
    if (!skip(separator)) refuse(fmt::format("expected '{}'", separator));
  }

  std::string_view token() {
    mark_ = next_;
    next_ = std::min(text_.find_first_of("/:", mark_), text_.size());
    return text_.substr(mark_, next_ - mark_);
  }

  std::optional<std::string> word(std::string_view what) {
    expect(':');
    const std::string_view text = token();
    if (text == "*") return {};
    if (!is_word(text)) refuse(fmt::format("{} must be {}", what, word_rule));
    return std::string(text);
  }

  std::optional<int> number(std::string_view what) {
    const std::string_view text = token();
    if (text == "*") return {};
    const std::optional<int> value = detail::parse_digits<int>(text);
    if (!value) refuse(fmt::format("{} must be a number from 0 to {}", what, std::numeric_limits<int>::max()));
    return value;
  }

  /// Refuses a field that was given before, even as `*`.
  void claim(std::string_view field) {
    if (std::find(claimed_.begin(), claimed_.end(), field) != claimed_.end()) {
      refuse(fmt::format("the {} is given twice", field));
    }
    claimed_.push_back(field);
  }

  [[noreturn]] void refuse(std::string_view why) const {
    throw Error(Code::invalid_argument,
                fmt::format("{} is no device name: at position {} ({}), {}", detail::quote(text_), mark_,
                            mark_ == text_.size() ? "the end" : detail::quote(text_.substr(mark_)), why));
  }

 private:
  std::string_view text_;
  std::size_t next_ = 0;
  std::size_t mark_ = 0;
  std::vector<std::string_view> claimed_;
};

}  // namespace

DeviceName::DeviceName(const char* text) {
  if (text == nullptr) throw Error(Code::invalid_argument, "a null pointer is no device name");
  *this = parse(text);
}

DeviceName DeviceName::with(Fields fields) {
  DeviceName name;
  name.fields_ = std::make_shared<const Fields>(std::move(fields));
  return name;
}

const DeviceName::Fields& DeviceName::all_open() noexcept {
  static constinit const Fields open{};
  return open;
}

DeviceName DeviceName::parse(std::string_view text) {
  Fields name;
  Reader reader(text);
  reader.skip('/');
  if (reader.at_end()) return with(std::move(name));

  while (true) {
    const std::string_view field = reader.token();
    if (field == "job") {
      reader.claim(field);
      name.job = reader.word("the job");
    } else if (field == "replica" || field == "task") {
      reader.claim(field);
      reader.expect(':');
      (field == "task" ? name.task : name.replica) = reader.number(field == "task" ? "the task" : "the replica");
    } else if (field == "device") {
      reader.claim(field);
      if (const auto type = reader.word("the device's type")) name.type = detail::upper_case(*type);
      if (reader.skip(':')) name.index = reader.number("the device's index");
    } else if (std::string type = detail::upper_case(std::string(field)); type == "CPU" || type == "GPU") {
      reader.claim("device");
      reader.expect(':');
      name.type = std::move(type);
      name.index = reader.number("the device's index");
    } else {
      reader.refuse("expected job, replica, task, device, cpu or gpu");
    }
    if (reader.at_end()) return with(std::move(name));
    reader.expect('/');
  }
}

DeviceName DeviceName::of_task(std::string job, int task) {
  check_word("job", job);
  check_number("task index", task);
  Fields name;
  name.job = std::move(job);
  name.replica = 0;
  name.task = task;
  return with(std::move(name));
}

DeviceName DeviceName::with_device(std::string type, int index) const {
  check_word("device type", type);
  check_number("device index", index);
  Fields name = fields();
  name.type = detail::upper_case(std::move(type));
  name.index = index;
  return with(std::move(name));
}

DeviceName DeviceName::task_name() const {
  Fields name = fields();
  name.type.reset();
  name.index.reset();
  return with(std::move(name));
}

DeviceName DeviceName::merged(const DeviceName& other) const {
  const auto unite = [&](std::string_view field, const auto& mine, const auto& theirs) {
    if (mine && theirs && *mine != *theirs) {
      throw Error(Code::invalid_argument,
                  fmt::format("{} and {} disagree on the {}: {} or {}", str(), other.str(), field, *mine, *theirs));
    }
    return mine ? mine : theirs;
  };
  Fields name;
  name.job = unite("job", job(), other.job());
  name.replica = unite("replica", replica(), other.replica());
  name.task = unite("task", task(), other.task());
  name.type = unite("device type", type(), other.type());
  name.index = unite("device index", index(), other.index());
  return with(std::move(name));
}

bool DeviceName::matches(const DeviceName& name) const noexcept {
  const auto allows = [](const auto& wanted, const auto& given) { return !wanted || wanted == given; };
  return allows(task(), name.task()) && allows(job(), name.job()) && allows(replica(), name.replica()) &&
         allows(type(), name.type()) && allows(index(), name.index());
}

std::string DeviceName::str() const {
  std::string text;
  const auto& [job, replica, task, type, index] = fields();
  if (job) text += "/job:" + *job;
  if (replica) text += "/replica:" + std::to_string(*replica);
  if (task) text += "/task:" + std::to_string(*task);
  if (type || index) text += "/device:" + type.value_or("*");
  if (index) text += ":" + std::to_string(*index);
  return text;
}

std::ostream& operator<<(std::ostream& out, const DeviceName& name) { return out << name.str(); }

std::string detail::list_names(std::span<const DeviceName> names) {
  constexpr std::size_t most = 8;
  std::string list;
  for (const DeviceName& name : names.first(std::min(names.size(), most)))
    list += (list.empty() ? "" : ", ") + name.str();
  return names.size() > most ? list + " and " + std::to_string(names.size() - most) + " more" : list;
}

}  // namespace coterie
