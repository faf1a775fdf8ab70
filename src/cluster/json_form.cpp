#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "cluster/paste_errors.hpp"
#include "cluster/spec_formats.hpp"

namespace coterie::detail {
namespace {

using Json = nlohmann::json;

/// A hint for the commonest JSON mistakes, or nothing. The parser stopped at the last character of `read`.
std::string_view advice(std::string_view read) {
  if (read.empty()) return "";
  const char last = read.back();
  if (last == '\'') return " (JSON strings take double quotes)";
  if (last == '#') return " (comments in JSON start with '//')";
  if ((last == ']' || last == '}') && trim(read.substr(0, read.size() - 1)).ends_with(',')) {
    return " (JSON allows no comma after the last item)";
  }
  return read.find_first_of("{[") == std::string_view::npos ? " (comments in the short form start with '#')" : "";
}

/// Refuses what the JSON library lets through: a repeated key, of which it would keep the last, endless nesting, and
/// so many values that their tree would fill the memory.
class StrictPass final : public Json::json_sax_t {
 public:
  StrictPass(std::string_view text, std::size_t max_tasks) : text_(text), max_tasks_(max_tasks) {}

  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& key) override {
    if (!keys_.back().insert(key).second) refuse("the JSON key {} is given twice", quote(key));
    return true;
  }
  bool parse_error(std::size_t position, const std::string& token, const Json::exception& error) override {
    const std::string_view read = text_.substr(0, position);
    check_last_token(read, token.size());
    std::string_view why = error.what();
    why.remove_prefix(why.find(' ') + 1);  // "[json.exception.parse_error.101] "
    why.remove_prefix(why.find(' ') + 1);
    refuse("the cluster is not valid JSON: {}{}", printable(why, 300), advice(read));
  }

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(Json::number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(Json::number_unsigned_t /*value*/) override { return count(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return count(); }
  bool string(std::string& /*value*/) override { return count(); }
  bool binary(Json::binary_t& /*value*/) override { return count(); }

 private:
  static constexpr std::size_t deepest = 64;

  /// How many values a `TF_CONFIG` may hold under the keys that are ignored.
  static constexpr std::size_t other_values = 65'536;

  /// Throws if a character that is not plain ASCII caused the parse error. The parser may have stopped inside that
  /// character, or have read on past a curly closing quote.
  void check_last_token(std::string_view read, std::size_t length) const {
    if (read.empty()) return;
    const std::size_t token = read.size() - std::min(read.size(), length);
    const std::size_t at = std::min({read.find("\u201c", token), read.find("\u201d", token), read.size() - 1});
    if (is_plain(read.substr(at, 1))) return;
    const std::size_t line = read.find_last_of("\r\n", at) + 1;
    refuse_character(fmt::format("line {} of the JSON", line_number(text_, read.substr(at))), text_.substr(line),
                     at - line);
  }

  bool count() {
    // A task takes two values at most: its address, and its job's list.
    if (++values_ <= other_values || (values_ - other_values) / 2 <= max_tasks_) return true;
    refuse("the JSON holds more values than the limit of {} tasks (max_tasks) allows", max_tasks_);
  }
  bool enter() {
    if (keys_.size() == deepest) refuse("the JSON is nested more than {} levels deep", deepest);
    keys_.emplace_back();
    return count();
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::string_view text_;
  std::size_t max_tasks_;
  std::size_t values_ = 0;
  std::vector<std::set<std::string>> keys_;
};

std::string describe(const Json& value) { return printable(value.dump()); }

Json read_object(std::string_view text, std::size_t max_tasks) {
  constexpr bool ignore_comments = true;
  StrictPass strict(text, max_tasks);
  Json::sax_parse(text, &strict, Json::input_format_t::json, /*strict=*/true, ignore_comments);
  Json root = Json::parse(text, nullptr, /*allow_exceptions=*/false, ignore_comments);
  if (!root.is_object()) {
    refuse(R"(the JSON must be an object, such as {{"worker":["HOST:PORT"]}}, not {})", describe(root));
  }
  return root;
}

/// The member of `object` named by the last part of `path`. The error lists the keys that are there, which shows a
/// misspelt one.
const Json& member(const Json& object, std::string_view path) {
  const auto found = object.find(path.substr(path.rfind('.') + 1));
  if (found != object.end()) return *found;
  std::vector<std::string> keys;
  for (auto it = object.begin(); it != object.end() && keys.size() < 8; ++it) keys.push_back(quote(it.key()));
  refuse("TF_CONFIG has no field '{}'; found {}", path,
         keys.empty() ? "no keys" : fmt::to_string(fmt::join(keys, ", ")));
}

const Json& object_member(const Json& object, std::string_view path) {
  const Json& value = member(object, path);
  if (!value.is_object()) refuse("TF_CONFIG's '{}' must be an object, not {}", path, describe(value));
  return value;
}

std::optional<int> as_index(const Json& value) {
  if (value.is_string()) return parse_digits<int>(trim(value.get_ref<const std::string&>()));
  if (!value.is_number()) return {};
  const auto number = value.get<double>();
  if (number < 0 || number > std::numeric_limits<int>::max() || std::trunc(number) != number) return {};
  return static_cast<int>(number);
}

void read_task(ClusterSpec& cluster, const std::string& job, int index, const Json& address, TaskCount& count) {
  count.add();
  if (!address.is_string()) {
    refuse(R"(task {} of job {} must be a string "HOST:PORT", not {})", index, quote(job), describe(address));
  }
  if (cluster.contains(job, index)) refuse("task {} of job {} is given twice", index, quote(job));
  const auto& text = address.get_ref<const std::string&>();
  if (!is_plain(job)) refuse_character("the name of a job", job);
  if (!is_plain(text)) refuse_character(fmt::format("the address of task {} of job {}", index, quote(job)), text);
  cluster.set(job, index, text);
}

ClusterSpec read_jobs(const Json& jobs, std::size_t max_tasks) {
  ClusterSpec cluster;
  TaskCount count(max_tasks);
  for (auto job = jobs.begin(); job != jobs.end(); ++job) {
    if (job->is_array()) {
      int index = 0;
      for (const Json& address : *job) read_task(cluster, job.key(), index++, address, count);
    } else if (job->is_object()) {
      for (auto task = job->begin(); task != job->end(); ++task) {
        const auto index = parse_digits<int>(trim(task.key()));
        if (!index) refuse("in job {}, key {} is no task index", quote(job.key()), quote(task.key()));
        read_task(cluster, job.key(), *index, *task, count);
      }
    } else {
      refuse("job {} must be a list of addresses or a map from index to address, not {}", quote(job.key()),
             describe(*job));
    }
  }
  return cluster;
}

/// Decides by the structure of `root`, not by the key `cluster` alone, which may be misspelt or be a job's name.
bool is_tf_config(const Json& root) {
  const auto holds_jobs = [](const Json& value) {
    return value.is_object() && std::any_of(value.begin(), value.end(), [](const Json& job) { return job.is_array(); });
  };
  if (std::any_of(root.begin(), root.end(), holds_jobs)) return true;
  if (const auto task = root.find("task"); task != root.end() && task->contains("type")) return true;
  const auto cluster = root.find("cluster");
  if (cluster == root.end() || cluster->is_array()) return false;
  return !cluster->is_object() || cluster->empty() || !is_digits(cluster->begin().key());
}

}  // namespace

ClusterSpec read_json_cluster(std::string_view text, std::size_t max_tasks) {
  const Json root = read_object(text, max_tasks);
  return read_jobs(is_tf_config(root) ? object_member(root, "cluster") : root, max_tasks);
}

TfConfig read_tf_config(std::string_view text, std::size_t max_tasks) {
  const Json root = read_object(text, max_tasks);
  ClusterSpec cluster = read_jobs(object_member(root, "cluster"), max_tasks);

  const Json& task = object_member(root, "task");
  const Json& type = member(task, "task.type");
  if (!type.is_string()) refuse("TF_CONFIG's 'task.type' must be a job's name, not {}", describe(type));
  const auto& job = type.get_ref<const std::string&>();
  if (!is_plain(job)) refuse_character("TF_CONFIG's 'task.type'", job);
  const Json& number = member(task, "task.index");
  const std::optional<int> index = as_index(number);
  if (!index) refuse("TF_CONFIG's 'task.index' must be a whole number from 0, not {}", describe(number));

  if (job == "evaluator" && *index == 0 && cluster.tasks(job).empty()) return {std::move(cluster), {job, 0, {}}};
  std::string address;
  try {
    address = cluster.address(job, *index);
  } catch (const Error& error) {
    refuse("TF_CONFIG's 'task.{}' is unknown: {}", cluster.tasks(job).empty() ? "type" : "index", error.message());
  }
  return {std::move(cluster), {job, *index, std::move(address)}};
}

}  // namespace coterie::detail
