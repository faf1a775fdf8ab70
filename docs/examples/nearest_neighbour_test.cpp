#include <coterie/tensor/npy.hpp>

#include <csignal>
#include <fstream>
#include <iterator>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include <coterie/server/local_workers.hpp>
#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/scratch.hpp"

namespace {

using Words = std::vector<std::string>;

support::Process start_demo(Words options) {
  options.insert(options.begin(), DEMO_PROGRAM);
  return support::Process(options, support::Process::Capture::output_and_errors);
}

void check_demo(const Words& options, int exit_code, const Words& parts) {
  support::Process demo = start_demo(options);
  std::string output;
  while (const auto line = demo.read_line()) output += *line + '\n';
  INFO(output);
  CHECK(demo.wait() == exit_code);
  for (const std::string& part : parts) {
    INFO("looking for: " << part);
    CHECK(output.find(part) != std::string::npos);
  }
}

std::string save(const Scratch& folder, const std::string& name, const co::Tensor& tensor) {
  co::save_npy(folder.path(name), tensor);
  return folder.path(name);
}

/// Small whole numbers: the arithmetic is exact, and many rows tie.
co::Tensor random_rows(const co::Shape& shape, unsigned seed) {
  co::Tensor rows = co::Tensor::empty(co::DType::f32, shape);
  std::minstd_rand random(seed);
  for (float& value : rows.mutable_values<float>()) value = static_cast<float>(random() % 7) - 3;
  return rows;
}

co::Tensor row_numbers(int count) {
  co::Tensor numbers = co::Tensor::empty(co::DType::i32, {count});
  std::int32_t next = 0;
  for (std::int32_t& number : numbers.mutable_values<std::int32_t>()) number = next++;
  return numbers;
}

/// For each test row, the first of the training rows that are nearest.
co::Tensor nearest_rows(const co::Tensor& train, const co::Tensor& test) {
  const std::size_t width = test.size() / test.shape()[0];
  const auto rows = train.values<float>();
  const auto queries = test.values<float>();
  std::vector<std::int64_t> nearest(test.shape()[0]);
  for (std::size_t query = 0; query < nearest.size(); ++query) {
    float least = std::numeric_limits<float>::infinity();
    for (std::int64_t row = 0; row < train.shape()[0]; ++row) {
      float distance = 0;
      for (std::size_t i = 0; i < width; ++i) {
        const float difference = rows[(row * width) + i] - queries[(query * width) + i];
        distance += difference * difference;
      }
      if (distance < least) nearest[query] = row;
      least = std::min(least, distance);
    }
  }
  return co::Tensor::of<std::int64_t>({nearest.size()}, nearest);
}

}  // namespace

TEST_CASE("the demo finds the original of every generated image") {
  check_demo({"--generate", "601"}, 0, {"using generated data", "searching on 2 workers", "101 of 101 right"});
}

TEST_CASE("the demo writes a trace of both workers") {
  const Scratch folder;
  check_demo({"--generate", "60", "--trace", folder.path("trace.json")}, 0, {"right"});
  std::ifstream file(folder.path("trace.json"));
  const std::string trace(std::istreambuf_iterator<char>(file), {});
  for (const char* part : {"task:0", "task:1", R"("name":"MatMul")", R"("name":"copy")", R"("dropped":0)"})
    CHECK(trace.find(part) != std::string::npos);
  check_demo({"--generate", "60", "--trace", folder.path("absent/trace.json")}, 1, {"cannot write", "No such file"});
}

TEST_CASE("the demo searches a user's files on an existing cluster as a plain loop does") {
  const int rows = GENERATE(1, 101);
  const Scratch folder;
  const co::LocalWorkers workers(3, {{COTERIE_PROGRAM}});
  const co::Tensor train = random_rows({rows, 2, 3}, 1);
  const co::Tensor test = random_rows({2500, 6}, 2);
  check_demo(
      {"--train", save(folder, "x.npy", train), "--train-labels", save(folder, "y.npy", row_numbers(rows)), "--test",
       save(folder, "q.npy", test), "--output", folder.path("out.npy"), "--cluster", workers.cluster().str()},
      0, {rows == 1 ? "searching on 1 worker" : "searching on 3 workers"});
  CHECK(co::load_npy(folder.path("out.npy")) == nearest_rows(train, test));
}

TEST_CASE("the demo says which file is unusable, and why") {
  const Scratch folder;
  const std::string rows = save(folder, "rows.npy", random_rows({4, 3}, 1));
  const std::string labels = save(folder, "labels.npy", row_numbers(4));
  const auto check_refused = [&](const std::string& x, const std::string& y, const std::string& q, const Words& parts) {
    check_demo({"--train", x, "--train-labels", y, "--test", q, "--test-labels", labels}, 1, parts);
  };
  const float nan = std::numeric_limits<float>::quiet_NaN();

  check_refused(folder.path("absent.npy"), labels, rows, {"absent.npy"});
  check_refused(labels, labels, rows, {"labels.npy", "the shape is [4]"});
  check_refused(save(folder, "none.npy", random_rows({0, 3}, 1)), labels, rows, {"none.npy", "[0,3]"});
  check_refused(save(folder, "nan.npy", co::Tensor::of<float>({1, 1}, {nan})), labels, rows, {"nan.npy", "NaN"});
  check_refused(rows, save(folder, "few.npy", row_numbers(3)), rows, {"few.npy", "expected 4 labels"});
  check_refused(rows, save(folder, "real.npy", random_rows({4}, 1)), rows, {"real.npy", "integers, not f32"});
  check_refused(rows, labels, save(folder, "wide.npy", random_rows({4, 5}, 1)), {"wide.npy", "5 values", "have 3"});

  check_demo({"--data-set", folder.path(".")}, 1, {"train-images-idx3-ubyte.gz", "No such file"});
  folder.write("train-images-idx3-ubyte.gz", "not an image");
  check_demo({"--data-set", folder.path(".")}, 1, {"train-images-idx3-ubyte.gz", "not an IDX file"});
}

TEST_CASE("the demo refuses a command line that makes no sense") {
  check_demo({"--help"}, 0, {"--cluster SPEC"});
  check_demo({"--fast"}, 1, {"unknown option '--fast'"});
  check_demo({"--cluster"}, 1, {"--cluster needs a value"});
  check_demo({"--generate=ten"}, 1, {"not 'ten'"});
  check_demo({"--train", "x.npy"}, 1, {"go together"});
  check_demo({"--generate", "6", "--data-set", "."}, 1, {"only one of"});
}

TEST_CASE("the demo's workers end when it is killed") {
  support::Process demo = start_demo({"--generate", "30000"});
  for (std::string line; !line.starts_with("searching");) line = demo.read_line().value();
  REQUIRE(kill(demo.id(), SIGKILL) == 0);
  CHECK(demo.wait() == 128 + SIGKILL);

  // The workers share the demo's standard error, so it ends only when they have.
  const auto read_to_the_end = [&] {
    while (demo.read_line(std::chrono::seconds(10))) continue;
  };
  CHECK_NOTHROW(read_to_the_end());
}
