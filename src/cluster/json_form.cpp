#include "base/text.hpp"
#include "cluster/spec_formats.hpp"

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

namespace coterie::detail {
namespace {

using Json = nlohmann::json;

[[noreturn]] void refuse(std::string why) { throw Error(Code::invalid_argument, std::move(why)); }

/// Refuses what the JSON library lets through: a repeated key, of which it would keep the last, and endless nesting.
class StrictPass final : public Json::json_sax_t {
 public:
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& key) override {
    if (!keys_.back().insert(key).second) refuse(fmt::format("the JSON key {} is given twice", quote(key)));
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& token, const Json::exception& error) override {
    std::string_view why = error.what();
    why.remove_prefix(why.find(' ') + 1);  // "[json.exception.parse_error.101] "
    why.remove_prefix(why.find(' ') + 1);
    refuse(fmt::format("the cluster is not valid JSON: {}{}", printable(why, 300),
                       token.ends_with('\'') ? " (JSON strings take double quotes)" : ""));
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(Json::number_integer_t /*value*/) override { return true; }
  bool number_unsigned(Json::number_unsigned_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }

 private:
  static constexpr std::size_t deepest = 64;

  bool enter() {
    if (keys_.size() == deepest) refuse(fmt::format("the JSON is nested more than {} levels deep", deepest));
    keys_.emplace_back();
    return true;
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;
};

std::string describe(const Json& value) { return printable(value.dump()); }

Json read_object(std::string_view text) {
  constexpr bool ignore_comments = true;
  StrictPass strict;
  Json::sax_parse(text, &strict, Json::input_format_t::json, /*strict=*/true, ignore_comments);
  Json root = Json::parse(text, nullptr, /*allow_exceptions=*/false, ignore_comments);
  if (!root.is_object()) {
    refuse(fmt::format(R"(the JSON must be an object, such as {{"worker":["HOST:PORT"]}}, not {})", describe(root)));
  }
  return root;
}

/// The member that `path` ends in. The error lists the keys that are there, which shows a misspelt one.
const Json& member(const Json& object, std::string_view path) {
  const auto found = object.find(path.substr(path.rfind('.') + 1));
  if (found != object.end()) return *found;
  std::vector<std::string> keys;
  for (auto it = object.begin(); it != object.end() && keys.size() < 8; ++it) keys.push_back(quote(it.key()));
  refuse(fmt::format("TF_CONFIG has no field '{}'; found {}", path,
                     keys.empty() ? "no keys" : fmt::to_string(fmt::join(keys, ", "))));
}

const Json& object_member(const Json& object, std::string_view path) {
  const Json& value = member(object, path);
  if (!value.is_object()) refuse(fmt::format("TF_CONFIG's '{}' must be an object, not {}", path, describe(value)));
  return value;
}

std::optional<int> as_index(const Json& value) {
  if (value.is_string()) return parse_digits<int>(trim(value.get_ref<const std::string&>()));
  if (!value.is_number()) return {};
  const auto number = value.get<double>();
  if (number < 0 || number > std::numeric_limits<int>::max() || std::trunc(number) != number) return {};
  return static_cast<int>(number);
}

void read_task(ClusterSpec& cluster, const std::string& job, int index, const Json& address) {
  if (!address.is_string()) {
    refuse(
        fmt::format(R"(task {} of job {} must be a string "HOST:PORT", not {})", index, quote(job), describe(address)));
  }
  if (cluster.contains(job, index)) refuse(fmt::format("task {} of job {} is given twice", index, quote(job)));
  cluster.set(job, index, address.get_ref<const std::string&>());
}

ClusterSpec read_jobs(const Json& jobs) {
  ClusterSpec cluster;
  for (auto job = jobs.begin(); job != jobs.end(); ++job) {
    if (job->is_array()) {
      int index = 0;
      for (const Json& address : *job) read_task(cluster, job.key(), index++, address);
    } else if (job->is_object()) {
      for (auto task = job->begin(); task != job->end(); ++task) {
        const auto index = parse_digits<int>(trim(task.key()));
        if (!index) refuse(fmt::format("in job {}, key {} is no task index", quote(job.key()), quote(task.key())));
        read_task(cluster, job.key(), *index, *task);
      }
    } else {
      refuse(fmt::format("job {} must be a list of addresses or a map from index to address, not {}", quote(job.key()),
                         describe(*job)));
    }
  }
  return cluster;
}

/// Goes by shape, not by the key `cluster` alone: that may be misspelt, or be the name of a job.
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

ClusterSpec read_json_cluster(std::string_view text) {
  const Json root = read_object(text);
  return read_jobs(is_tf_config(root) ? object_member(root, "cluster") : root);
}

TfConfig read_tf_config(std::string_view text) {
  const Json root = read_object(text);
  ClusterSpec cluster = read_jobs(object_member(root, "cluster"));

  const Json& task = object_member(root, "task");
  const Json& type = member(task, "task.type");
  if (!type.is_string()) refuse(fmt::format("TF_CONFIG's 'task.type' must be a job's name, not {}", describe(type)));
  const auto& job = type.get_ref<const std::string&>();
  const Json& number = member(task, "task.index");
  const std::optional<int> index = as_index(number);
  if (!index) refuse(fmt::format("TF_CONFIG's 'task.index' must be a whole number from 0, not {}", describe(number)));

  std::string address;
  try {
    address = cluster.address(job, *index);
  } catch (const Error& error) {
    refuse(fmt::format("TF_CONFIG's 'task.{}' is unknown: {}", cluster.tasks(job).empty() ? "type" : "index",
                       error.message()));
  }
  return {std::move(cluster), {job, *index, std::move(address)}};
}

}  // namespace coterie::detail
