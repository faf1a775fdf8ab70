// What people and schedulers write: device names, cluster specs and Slurm's lists.

#include <coterie/cluster/cluster_spec.hpp>
#include <coterie/cluster/device_name.hpp>

#include <cstdint>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cluster/address.hpp"
#include "cluster/slurm_lists.hpp"
#include "fuzz/target.hpp"

namespace fuzz {
namespace {

using coterie::ClusterSpec;
using coterie::Code;
using coterie::DeviceName;

template <class Read>
auto read_text(Read read) {
  return unless_refused({Code::invalid_argument}, read);
}

/// Two names, with a `|` between them.
void run_device_names(std::string_view input) {
  const std::size_t bar = input.find('|');
  const auto name = read_text([&] { return DeviceName::parse(input.substr(0, bar)); });
  if (!name) return;
  require(DeviceName::parse(name->str()) == *name, "a printed name reads back", name->str());
  require(name->matches(*name) && name->task_name().matches(*name), "a name is matched by itself and by its task");

  const auto other = read_text([&] { return DeviceName::parse(input.substr(bar + 1)); });
  if (!other) return;
  require((*name == *other) == (name->str() == other->str()), "names are equal if they print alike");
  const auto both = read_text([&] { return name->merged(*other); });
  require(both == read_text([&] { return other->merged(*name); }), "merging is symmetric");
  require(name->matches(*other) == (both == other), "a pattern matches the names to which it adds nothing");
  if (both) require(DeviceName::parse(both->str()) == *both, "a merged name reads back", both->str());
}

Strings device_name_seeds() {
  return {"/job:worker/replica:0/task:1/device:CPU:0",
          "job:ps/task:2147483647|/cpu:0",
          "/gpu:1/task:*|/device:GPU:*/job:a_b",
          "/job:*/replica:*/device:*:3|/device:my_device",
          "/task:1|/task:2",
          "/"};
}

void check_cluster(const ClusterSpec& cluster) {
  require(!cluster.empty() && cluster.size() == cluster.tasks().size(), "a cluster has tasks");
  require(ClusterSpec::parse(cluster.str()) == cluster, "the short form reads back", cluster.str());
  require(ClusterSpec::parse(cluster.to_json()) == cluster, "the JSON reads back", cluster.to_json());
  for (const ClusterSpec::Task& task : cluster.tasks()) {
    require(DeviceName::parse(task.name().str()) == task.name(), "a task's name reads back", task.job);
    const auto address = coterie::detail::Address::parse(task.address);
    const std::string canonical = address.canonical();
    require(address.port != 0 && address.str() == task.address, "an address reads back", task.address);
    require(coterie::detail::Address::parse(canonical).canonical() == canonical, "so does its canonical form");
  }
}

/// Never `load`, which would open whatever file the input names.
void run_cluster_specs(std::string_view input) {
  const auto cluster = read_text([&] { return ClusterSpec::parse(input); });
  if (cluster) check_cluster(*cluster);
  const auto config = read_text([&] { return coterie::TfConfig::parse(input); });
  if (!config) return;
  require(cluster == config->cluster, "both readers of a TF_CONFIG find the same cluster");
  require(config->cluster.address(config->task.job, config->task.index) == config->task.address,
          "the task of a TF_CONFIG is in its cluster");
}

Strings cluster_spec_seeds() {
  Strings seeds{"worker=h1:7070,h2:7070;ps=h3:7070",
                "# a comment\r\nworker = 5@10.0.0.1:1,\r\n  [::1]:2, 9@[fe80::1%eth0]:3\r\nps=localhost:4\r\n",
                R"({"worker":["h1:7070","h2:7070"],"ps":{"3":"h3:1"}})",
                "\xef\xbb\xbf// a comment\n{\"cluster\":{\"0\":\"a:1\"}, /* another */ \"task\":[\"b:1\",],}",
                R"({"cluster":{"chief":["a:1"],"w":{"2":"b:1"}},"task":{"type":"w","index":2},"environment":"cloud"})",
                R"({"cluster":{"w":{"0":"b:1"}},"task":{"type":"w","index":"0","trial":[1.5,null,true]}})"};
  std::string wide = "\xff\xfe";
  for (const char c : seeds[0]) wide += {c, '\0'};
  seeds.push_back(wide);
  return seeds;
}

void run_slurm_lists(std::string_view input) {
  using coterie::detail::expand_host_list;
  using coterie::detail::expand_task_counts;
  using coterie::detail::most_tasks;
  constexpr std::size_t quick_to_check = 500;

  if (const auto hosts = read_text([&] { return expand_host_list(input); })) {
    require(!hosts->empty() && hosts->size() <= most_tasks, "a list of hosts is within the limit");
    if (hosts->size() < quick_to_check) {
      const std::string plain = fmt::to_string(fmt::join(*hosts, ","));
      require(expand_host_list(plain) == *hosts, "an expanded list of hosts reads back", plain);
    }
  }
  if (const auto counts = read_text([&] { return expand_task_counts(input); })) {
    const auto total = std::accumulate(counts->begin(), counts->end(), std::int64_t{0});
    require(!counts->empty() && counts->size() <= most_tasks && total <= most_tasks, "counts are within the limit");
    if (counts->size() < quick_to_check) {
      const std::string plain = fmt::to_string(fmt::join(*counts, ","));
      require(expand_task_counts(plain) == *counts, "an expanded list of counts reads back", plain);
    }
  }
}

Strings slurm_list_seeds() {
  return {"n[009-011],r[1-2]n[1,3]", "login, gpu-[1,4-6].example", "n[9223372036854775806-9223372036854775807]",
          "3(x2),1", "0,16(x4)"};
}

}  // namespace

Target device_names() {
  return {"device_names",
          run_device_names,
          device_name_seeds,
          {"/job:", "/replica:", "/task:", "/device:", "/cpu:", "/gpu:", "CPU", ":*", "|", "2147483648"}};
}

Target cluster_specs() {
  return {"cluster_specs",
          run_cluster_specs,
          cluster_spec_seeds,
          {R"("cluster":)",
           R"("task":)",
           R"("type":)",
           R"("index":)",
           R"(["h:1"])",
           R"({"0":"h:2"})",
           "\\u00e9",
           "null",
           "1e9",
           "/*",
           "*/",
           "//",
           "\r\n",
           "2147483647@",
           ":65535",
           "[::ffff:1.2.3.4]",
           "%lo",
           "\xef\xbb\xbf",
           "\xfe\xff",
           "\xc2\xa0",
           "\xe2\x80\x9c",
           "\xe2\x80\x8b"}};
}

Target slurm_lists() { return {"slurm_lists", run_slurm_lists, slurm_list_seeds, {"[0-9]", "[1,2]", "(x2)", "65536"}}; }

}  // namespace fuzz
