#include <coterie/cluster/device_name.hpp>

#include <string>
#include <vector>

#include "cluster/address.hpp"
#include "support/catch.hpp"

using co::DeviceName;
using co::detail::Address;
using namespace std::string_literals;

TEST_CASE("a name is read in any order and printed in one", "[names]") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"/job:worker/replica:0/task:1/device:CPU:2", "/job:worker/replica:0/task:1/device:CPU:2"},
      {"/device:cpu:2/task:1/job:worker/replica:0", "/job:worker/replica:0/task:1/device:CPU:2"},
      {"job:My_job-2/task:007", "/job:My_job-2/task:7"},
      {"/job:*/replica:*/task:3/device:*:*", "/task:3"},
      {"/cpu:0", "/device:CPU:0"},
      {"/CPU:0", "/device:CPU:0"},
      {"gpu:1", "/device:GPU:1"},
      {"/gpu:*", "/device:GPU"},
      {"/device:XLA_GPU/task:2147483647", "/task:2147483647/device:XLA_GPU"},
      {"/device:*:3", "/device:*:3"},
      {"/", ""},
      {"", ""}};
  for (const auto& [text, printed] : cases) {
    CAPTURE(text);
    CHECK(DeviceName::parse(text).str() == printed);
    CHECK(DeviceName::parse(printed) == DeviceName::parse(text));
  }
}

TEST_CASE("a name's fields can be read and replaced", "[names]") {
  const DeviceName name = DeviceName::of_task("worker", 4).with_device("cpu", 1);
  CHECK(name == "/job:worker/replica:0/task:4/device:CPU:1");
  CHECK(name.job().value_or("") == "worker");
  CHECK(name.replica().value_or(-1) == 0);
  CHECK(name.task().value_or(-1) == 4);
  CHECK(name.type().value_or("") == "CPU");
  CHECK(name.index().value_or(-1) == 1);
  CHECK(name.task_name() == "/job:worker/replica:0/task:4"s);
  const std::string text = name;
  CHECK(text == to_string(name));
  CHECK_FALSE(DeviceName().job());

  check_error(error_of([] { DeviceName::of_task("a/task:1", 0); }), co::Code::invalid_argument, "job 'a/task:1'");
  check_error(error_of([] { DeviceName::of_task("a", -1); }), co::Code::invalid_argument, "-1");
  check_error(error_of([&] { name.with_device("", 0); }), co::Code::invalid_argument, "device type");
  check_error(error_of([&] { name.with_device("CPU", -2); }), co::Code::invalid_argument, "-2");
}

TEST_CASE("a malformed name is refused with the position", "[names]") {
  struct Case {
    std::string text;
    int position;
    std::string why;
  };
  const std::vector<Case> cases{{"/job:123", 5, "the job must be a letter"},
                                {"/task:-1", 6, "from 0 to 2147483647"},
                                {"/task:1/task:2", 8, "task is given twice"},
                                {"/task:*/task:2", 8, "task is given twice"},
                                {"/cpu:0/device:GPU:1", 7, "device is given twice"},
                                {"/bar:3", 1, "expected job"},
                                {"/device:GPU:", 12, "the device's index"},
                                {"/task:2147483648", 6, "from 0 to"},
                                {"/replica:99999999999999999999999", 9, "the replica"},
                                {"/task:1x", 6, "the task"},
                                {"/task:1:2", 7, "expected '/'"},
                                {"/task", 5, "expected ':'"},
                                {"/job:a//task:1", 7, "expected job"},
                                {"/job:a\n", 5, "\\x0a"},
                                {"/job:" + std::string(1000, 'a'), 5, "at most"}};
  for (const Case& bad : cases) {
    check_error(error_of([&] { DeviceName::parse(bad.text); }), co::Code::invalid_argument,
                "position " + std::to_string(bad.position) + " ", bad.why);
  }
  const char* null = nullptr;
  check_error(error_of([&] { return DeviceName(null); }), co::Code::invalid_argument, "null");
}

TEST_CASE("names match and sort by their fields", "[names]") {
  const DeviceName device = "/job:worker/replica:0/task:10/device:CPU:0";
  CHECK(DeviceName().matches(device));
  CHECK(DeviceName("/task:10/cpu:*").matches(device));
  for (const DeviceName other : {"/task:1", "/job:work", "/replica:1", "/device:GPU", "/device:*:1"}) {
    CAPTURE(other);
    CHECK_FALSE(other.matches(device));
  }
  CHECK_FALSE(device.matches(device.task_name()));

  CHECK(DeviceName("/job:a/task:2") < DeviceName("/job:a/task:10"));
  CHECK(DeviceName("/job:a/task:10") < DeviceName("/job:b/task:2"));
  CHECK(device.task_name() < device);
}

TEST_CASE("merging unites fields, and a clash names its field", "[names]") {
  CHECK(DeviceName("/job:a/device:GPU").merged("/job:a/task:1/device:*:2") == "/job:a/task:1/device:GPU:2");

  const DeviceName full = "/job:a/replica:0/task:1/cpu:0";
  const auto clash = [&](const char* other) { return error_of([&] { full.merged(other); }); };
  check_error(clash("/job:b"), co::Code::invalid_argument, "the job: a or b");
  check_error(clash("/replica:1"), co::Code::invalid_argument, "the replica");
  check_error(clash("/task:10"), co::Code::invalid_argument, "the task: 1 or 10");
  check_error(clash("/gpu:0"), co::Code::invalid_argument, "the device type");
  check_error(clash("/cpu:1"), co::Code::invalid_argument, "the device index");
}

TEST_CASE("an address is a name, IPv4 or IPv6, with a port", "[address]") {
  CHECK(Address::parse(" node-1.example.:65535\r\n") == Address{"node-1.example.", 65535});
  CHECK(Address::parse("127.0.0.1:0") == Address{"127.0.0.1", 0});
  CHECK(Address::parse("[::1]:7070") == Address{"::1", 7070});
  CHECK(Address::parse("[fe80::1%eth0]:07070").str() == "[fe80::1%eth0]:7070");
  CHECK(Address::parse("[0:0::A]:1").canonical() == "[::a]:1");
  CHECK(Address::parse("Node:1").canonical() == "node:1");
}

TEST_CASE("a malformed address is refused with the cause", "[address][errors]") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "empty"},           {"host", "no port"},        {"host:", "no port"},     {"[::1]", "no port"},
      {":7070", "no host"},    {"7070", "no host"},        {"host:65536", "65535"},  {"host:-1", "'-1'"},
      {"host:http", "'http'"}, {"a:1 b:2", "'1 b:2'"},     {"::1:7070", "brackets"}, {"[::1:7070", "closing"},
      {"[host]:1", "no IPv6"}, {"[::1\0x]:1"s, "no IPv6"}, {"grpc://host:1", "URL"}, {"10.0.0.256:1", "IPv4"},
      {"my host:1", "letters"}};
  for (const auto& bad : cases) {
    check_error(error_of([&] { Address::parse(bad.first); }), co::Code::invalid_argument, bad.second);
  }
}
