#include <coterie/cluster/cluster_spec.hpp>

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/scratch.hpp"

using co::ClusterSpec;
using co::Code;
using co::TfConfig;
using namespace std::string_literals;

namespace {

const char* const short_form = "ps=h3:7070;worker=h1:7070,[::1]:7071";
const char* const json = R"({"ps":["h3:7070"],"worker":["h1:7070","[::1]:7071"]})";

std::string tf_config(const std::string& task) { return R"({"cluster":)"s + json + R"(,"task":)" + task + "}"; }

std::string utf16(const std::string& ascii, bool little_endian) {
  std::string bytes;
  for (const char c : ascii) bytes += little_endian ? std::string{c, '\0'} : std::string{'\0', c};
  return bytes;
}

template <class... Parts>
void check_refused(const std::string& text, const Parts&... parts) {
  CAPTURE(text.substr(0, 200));
  check_error(error_of([&] { ClusterSpec::parse(text); }), Code::invalid_argument, parts...);
}

}  // namespace

TEST_CASE("a cluster lists its tasks by job and index", "[spec]") {
  ClusterSpec cluster;
  CHECK(cluster.empty());
  cluster.set("worker", 10, " h1:1 ");
  cluster.set("worker", 2, "h2:1");
  cluster.set("ps", 0, "h3:1");

  CHECK(cluster.size() == 3);
  CHECK(cluster.jobs() == std::vector<std::string>{"ps", "worker"});
  CHECK(cluster.tasks() ==
        std::vector<ClusterSpec::Task>{{"ps", 0, "h3:1"}, {"worker", 2, "h2:1"}, {"worker", 10, "h1:1"}});
  CHECK(cluster.tasks("worker").at(1).name() == "/job:worker/replica:0/task:10");
  CHECK(cluster.tasks("chief").empty());
  CHECK(cluster.address("worker", 10) == "h1:1");
  CHECK_FALSE(cluster.contains("worker", 1));

  cluster.erase("ps", 0);
  CHECK(cluster == ClusterSpec::parse("worker=2@h2:1,10@h1:1"));
}

TEST_CASE("a bad or unknown task is named, and changes nothing", "[spec][errors]") {
  ClusterSpec cluster = ClusterSpec::parse(short_form);
  check_error(error_of([&] { cluster.set("1st", 0, "h:1"); }), Code::invalid_argument, "job '1st'");
  check_error(error_of([&] { cluster.set("a", -1, "h:1"); }), Code::invalid_argument, "index -1");
  check_error(error_of([&] { cluster.set("a", 3, "h"); }), Code::invalid_argument, "task:3", "no port");
  check_error(error_of([&] { cluster.set("a", 3, "h:0"); }), Code::invalid_argument, "task:3", "port 0");
  check_error(error_of([&] { cluster.address("wroker", 0); }), Code::not_found, "job 'wroker'", "ps, worker");
  check_error(error_of([&] { cluster.erase("worker", 2); }), Code::not_found, "no task 2", "0 to 1");
  CHECK(cluster.str() == short_form);
}

TEST_CASE("two tasks can swap addresses, but not share one", "[spec][errors]") {
  ClusterSpec cluster = ClusterSpec::parse("worker=a:1,b:1");
  cluster.set("worker", 0, "b:1");
  check_error(error_of([&] { cluster.validate(); }), Code::invalid_argument, "b:1", "task:0", "task:1");
  cluster.set("worker", 1, "a:1");
  CHECK_NOTHROW(cluster.validate());

  check_refused("ps=Host:1;worker=host:01", "used twice", "/job:ps", "/job:worker");
  check_refused(R"({"a":["[::1]:1","[0::0:1]:1"]})", "used twice");
}

TEST_CASE("both forms are printed as they are read", "[spec]") {
  CHECK(ClusterSpec::parse(short_form).to_json() == json);
  CHECK(ClusterSpec::parse(json).str() == short_form);

  const ClusterSpec sparse = ClusterSpec::parse(R"({"w":{"10":"c:1","2":"a:1","3":"b:1","2147483647":"d:1"}})");
  CHECK(sparse.str() == "w=2@a:1,b:1,10@c:1,2147483647@d:1");
  CHECK(ClusterSpec::parse(sparse.str()) == sparse);
  CHECK(ClusterSpec::parse(sparse.to_json()) == sparse);
}

TEST_CASE("a job may be called cluster or task", "[spec]") {
  const ClusterSpec cluster = ClusterSpec::parse(GENERATE("cluster=a:1;task=b:1", "cluster=4@a:1;task=2@b:1"));
  CHECK(ClusterSpec::parse(cluster.to_json()) == cluster);
  CHECK(ClusterSpec::parse(R"({"cluster":)" + cluster.to_json() + "}") == cluster);
}

TEST_CASE("a cluster is read as editors and shells save it", "[spec]") {
  const Scratch scratch;
  const std::vector<std::string> texts{
      " worker = h1:7070 , [::1]:7071 ; ps = h3:7070 ;",
      "# two jobs\r\nworker=h1:7070,  # the big one\r\n  [::1]:7071,\r\n\r\nps=\r\n  h3:7070\r\n",
      "worker=h1:7070,[::1]:7071\rps=h3:7070",
      "// ours\r\n{\r\n\t\"worker\": [\" h1:7070\", \"[::1]:7071 \"], \"ps\": {\"0\": \"h3:7070\"}, \"chief\": []}\r\n",
      tf_config(R"({"type":"evaluator","index":0},"environment":"cloud","job":{"args":[1]})")};
  for (const std::string& text : texts) {
    CAPTURE(text);
    CHECK(ClusterSpec::load(text).str() == short_form);
    for (const std::string& bytes : {text, "\xef\xbb\xbf" + text, "\xff\xfe" + utf16(text, true),
                                     "\xfe\xff" + utf16(text, false), utf16(text, true), utf16(text, false)}) {
      CHECK(ClusterSpec::load(scratch.write("run=3.txt", bytes)).str() == short_form);
    }
  }
}

TEST_CASE("a mistake in the short form is named", "[spec][errors]") {
  check_refused("", "no task");
  check_refused("# nothing\n", "no task");
  check_refused("h1:1,h2:1", "names no job");
  check_refused("worker=", "job 'worker' has no address");
  check_refused("worker=h1:1,h2", "task:1", "no port");
  check_refused("worker=h1:1,,h2:1", "task:1", "empty");
  check_refused("worker=h1:1,ps=h2:1", "put ';' between jobs");
  check_refused("worker=h1:1;worker=h2:1", "job 'worker' is given twice");
  check_refused("worker=h1:1,0@h2:1", "task 0 of job 'worker' is given twice");
  check_refused("worker=x@h1:1", "index of 'x@h1:1'");
  check_refused("worker=2147483647@h1:1,h2:1", "index of 'h2:1'");
}

TEST_CASE("a mistake in the JSON is named", "[spec][errors]") {
  check_refused("{}", "no task");
  check_refused(R"({"cluster":{}})", "no task");
  check_refused(R"({"clutser":{"worker":["h:1"]}})", "no field 'cluster'", "'clutser'");
  check_refused(R"({"Cluster":{"w":{"1":"h:1"}},"task":{"type":"w","index":1}})", "no field 'cluster'", "'Cluster'");
  check_refused(R"({"cluster":"h:1"})", "'cluster' must be an object");
  check_refused(R"(["h:1"])", "must be an object");
  check_refused(R"({"worker":"h:1"})", "job 'worker' must be a list");
  check_refused(R"({"worker":["h:1",7070]})", "task 1 of job 'worker'", "7070");
  check_refused(R"({"worker":{"first":"h:1"}})", "'first' is no task index");
  check_refused(R"({"worker":["h:1"],"worker":["h:2"]})", "'worker' is given twice");
  check_refused(R"({"worker":{"1":"h:1","01":"h:2"}})", "task 1 of job 'worker' is given twice");
  check_refused("{\n'worker':['h:1']}", "line 2", "double quotes");
  check_refused(json + "}"s, "not valid JSON");
  check_refused(json + "\0}"s, "zero byte");
  check_refused("\xff\xfe{"s, "UTF-16");
}

TEST_CASE("a character that only looks right is named, with its place", "[spec][errors]") {
  check_refused("# caf\u00e9\r\nps=h:1\r\nworker=\u00a0h:2", "line 3", "non-breaking space", "after 'worker='");
  check_refused("ps=h:1\rworker=h:2,\u200bh:3", "line 2", "invisible");
  check_refused("ps=h:1\n\ufeffworker=h:2", "line 2", "byte-order mark", "at its start");
  check_refused("worker=gpu\u20131:1", "dash", "after 'worker=gpu'");
  check_refused("ps=h:1\uff1bworker=h:2", "full-width");
  check_refused("\u201cworker=h:1\u201d", "curly quote");
  check_refused("worker=h:1\n\x1a", "line 2", "control character");
  check_refused("worker=caf\xe9:1", "not ASCII");
  check_refused("{\n\u201cworker\u201d: []}", "line 2", "curly quote");
  check_refused("{\n\"worker\": [\"h:1\u201d]\n}", "line 2", "curly quote", "h:1'");
  check_refused("{\"worker\":\u00a0[\"h:1\"]}", "line 1", "non-breaking space");
  check_refused("{\"worker\":[\"h:1\u00a0\"]}", "task 0 of job 'worker'", "non-breaking space");
  check_refused("{\"\uff57orker\":[\"h:1\"]}", "name of a job", "full-width");
  check_refused("\xff\xfe" + utf16("worker=", true) + "\xa0\0"s, "non-breaking space");
  check_refused("\xfe\xff" + utf16("{", false) + "\x20\x1c", "curly quote");
  // Where nothing is read, anything goes, and it is not blamed for a slip nearby.
  CHECK(ClusterSpec::parse("// \u201cours\u201d\n" + tf_config("{},\"by\":\"Zo\u00eb\"")).str() == short_form);
  check_refused("{\"by\":\"Zo\u00eb\",}", "comma after the last item");
  check_refused("{\"by\":\"Zo\u00eb\",\u00a0}", "non-breaking space");
  check_refused("{\"worker\":[] // caf\u00e9\n x}", "not valid JSON", "line 2");
}

TEST_CASE("a cluster that was pasted with its wrapping, or in another syntax, is told so", "[spec][errors]") {
  check_refused("```json\n"s + json + "\n```\n", "code fence");
  check_refused("export TF_CONFIG='"s + json + "'", "shell's assignment");
  check_refused("#!/bin/sh\nTF_CONFIG="s + json, "shell's assignment");
  check_refused("'"s + json + "'", "inside quotes");
  check_refused("\""s + short_form + "\"", "inside quotes");
  check_refused("{\\rtf1\\ansi worker=h:1}", "rich text");
  check_refused("{\"worker\":[\"h:1\",\r\n]}", "line 2", "comma after the last item");
  check_refused("# ours\n"s + json, "'//'");
  check_refused("{\"worker\":[\"h:1\"] # ours\n}", "'//'");
  check_refused("// ours\n"s + short_form, "'#'");
  check_refused("worker=h:1 h:2", "put ',' between addresses");
  check_error(error_of([] { TfConfig::parse("'" + tf_config("{}") + "'"); }), Code::invalid_argument, "inside quotes");
  CHECK(ClusterSpec::parse("# once TF_CONFIG={}\n"s + short_form).str() == short_form);
}

TEST_CASE("the limits on a cluster's tasks and bytes can be moved", "[spec][limits]") {
  const Scratch scratch;
  const std::string config = tf_config(R"({"type":"ps","index":0})");
  for (const std::string& text : {short_form + ""s, json + ""s, config}) {
    const std::string path = scratch.write("cluster", text);
    CHECK(co::SpecReader{.max_tasks = 3, .max_bytes = text.size()}.load(path).str() == short_form);
    CHECK(co::SpecReader{SIZE_MAX, SIZE_MAX}.load(path).str() == short_form);
    check_error(error_of([&] { co::SpecReader{.max_tasks = 2}.load(path); }), Code::invalid_argument, path,
                "limit of 2 tasks (max_tasks)");
    check_error(error_of([&] { co::SpecReader{.max_bytes = text.size() - 1}.load(path); }), Code::invalid_argument,
                path, "bytes (max_bytes)");
  }
  check_error(error_of([&] { co::SpecReader{.max_tasks = 2}.parse_tf_config(config); }), Code::invalid_argument,
              "max_tasks");
}

TEST_CASE("a cluster has 65536 tasks at most, unless the caller allows more", "[spec][limits]") {
  std::string text = "w=";
  for (int task = 0; task <= 65'536; ++task) text += "h" + std::to_string(task) + ":1,";
  check_refused(text, "limit of 65536 tasks (max_tasks)");
  CHECK(co::SpecReader{.max_tasks = 65'537}.parse(text).size() == 65'537);

  std::string values = R"({"cluster":{"w":["h:1"]},"other":[)";
  for (int value = 0; value < 200'000; ++value) values += "0,";
  check_refused(values + "0]}", "more values", "65536 tasks (max_tasks)");
}

TEST_CASE("deep, huge or damaged text is refused without a crash", "[spec][errors]") {
  check_refused(R"({"a":)" + std::string(1'000'000, '['), "nested");
  check_refused(std::string(std::size_t{17} << 20U, ' '), "limit");

  std::mt19937 random(GENERATE(1U, 2U));
  for (std::string text : {short_form + ""s, tf_config(R"({"type":"ps","index":0})")}) {
    for (int round = 0; round < 500; ++round) {
      std::string damaged = text;
      damaged[random() % text.size()] = round % 2 == 0 ? static_cast<char>(random()) : text[random() % text.size()];
      try {
        const ClusterSpec cluster = ClusterSpec::parse(damaged);
        CHECK(ClusterSpec::parse(cluster.str()) == cluster);
      } catch (const co::Error& error) {
        CHECK(error.code() == Code::invalid_argument);
      }
    }
  }
}

TEST_CASE("an error in a file names the file", "[spec][errors]") {
  const Scratch scratch;
  const auto failure = [](const std::string& spec) { return error_of([&] { ClusterSpec::load(spec); }); };
  check_error(failure(scratch.path("missing.json")), Code::not_found, "missing.json", "No such file");
  check_error(failure(scratch.path("")), Code::invalid_argument, "directory");
  check_error(failure(scratch.write("bad.txt", "worker=h")), Code::invalid_argument, "bad.txt", "task:0", "no port");
  check_error(failure("worker=h"), Code::invalid_argument, "no port");
  check_error(failure("h:1"), Code::invalid_argument, "names no job");
}

TEST_CASE("TF_CONFIG gives a process its task", "[spec]") {
  const std::string index = GENERATE("1", R"("1")", "1.0");
  const TfConfig config = TfConfig::parse(tf_config(R"({"type":"worker","trial":7,"index":)" + index + "}"));
  CHECK(config.cluster.str() == short_form);
  CHECK(config.task == ClusterSpec::Task{"worker", 1, "[::1]:7071"});
}

TEST_CASE("TF_CONFIG has no silent single-node mode", "[spec][errors]") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "not valid JSON"},
      {"{}", "no field 'cluster'"},
      {R"({"cluster":)"s + json + "}", "no field 'task'"},
      {tf_config("null"), "'task' must be an object"},
      {tf_config(R"({"index":0})"), "no field 'task.type'"},
      {tf_config(R"({"type":"ps"})"), "no field 'task.index'"},
      {tf_config(R"({"type":0,"index":0})"), "'task.type' must be"},
      {tf_config(R"({"type":"chief","index":0})"), "'task.type' is unknown"},
      {tf_config(R"({"type":"ps\u00a0","index":0})"), "'task.type' has a non-breaking space"},
      {tf_config(R"({"type":"ps","index":1})"), "'task.index' is unknown"},
      {tf_config(R"({"type":"ps","index":-1})"), "'task.index' must be"},
      {tf_config(R"({"type":"ps","index":0.5})"), "'task.index' must be"},
      {tf_config(R"({"type":"ps","index":4294967296})"), "'task.index' must be"},
      {tf_config(R"({"type":"ps","index":"$RANK"})"), "$RANK"},
      {R"({"cluster":{"a":["h:1","h:1"]},"task":{"type":"a","index":0}})", "used twice"}};
  for (const auto& bad : cases) {
    check_error(error_of([&] { TfConfig::parse(bad.first); }), Code::invalid_argument, bad.second);
  }
}

TEST_CASE("an MPI hostfile is recognised, and the wanted form is shown", "[spec][errors]") {
  check_refused("# racks\nna slots=4 max_slots=8\nnb slots=4\n", "line 2", "MPI hostfile", "worker=HOST:PORT");
  check_refused("na\tmax_slots=8", "MPI hostfile");
}
