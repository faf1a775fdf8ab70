// Slices of stored tensors, and the folders of models.

#include <fstream>

#include "model/tensors.hpp"

namespace {

std::uint64_t bytes_read() {
  std::ifstream counters("/proc/thread-self/io");
  std::string name;
  std::uint64_t count = 0;
  counters >> name >> count;
  return count;
}

}  // namespace

TEST_CASE("Load gives what Slice and Split would, and reads no more") {
  const Scratch scratch;
  const co::LocalOps ops(ops_with_files(scratch));
  const Tensor whole = counting({50, 40, 100});
  ops.run("Save", whole, attr("path", "x.safetensors"), attr("names", "x"));
  co::save_npy(scratch.path("rows.npy"), whole);
  co::save_npy(scratch.path("columns.npy"), whole, {.order = co::Order::column_major, .endian = std::endian::big});
  const co::Attribute path = attr("path", GENERATE("x.safetensors", "rows.npy", "columns.npy"));
  const std::vector<std::pair<const char*, std::vector<co::Attribute>>> cuts{
      {"Slice", {attr("begin", {1, 2, 3}), attr("size", {4, -1, 5})}},
      {"Slice", {attr("begin", {50, 0, 0}), attr("size", {-1, -1, -1})}},
      {"Split", {attr("parts", 7), attr("index", 6)}},
      {"Split", {attr("axis", -2), attr("parts", 3), attr("index", 1)}},
      {"Split", {attr("axis", 2), attr("sizes", {90, 10}), attr("index", 1)}},
  };
  for (const auto& [op, attributes] : cuts) {
    const std::uint64_t before = bytes_read();
    const Tensor part = ops.run("Load", path, attributes);
    CHECK(bytes_read() - before < part.size_bytes() + 1024);
    CHECK(part == ops.run(op, whole, attributes));
  }
  check_error(error_of([&] { ops.run("Load", path, attr("begin", {0, 0, 99}), attr("size", {1, 1, 2})); }),
              Code::out_of_range, "[50,40,100]");
  check_error(error_of([&] { ops.run("Load", path, attr("begin", 0), attr("parts", 2)); }), Code::invalid_argument,
              "not both");
  check_error(error_of([&] { ops.run("Load", path, attr("axis", 0)); }), Code::invalid_argument, "'parts'");
}

TEST_CASE("a model's folder opens with or without shards, and says what is wrong with it") {
  const Scratch scratch;
  const co::LocalOps ops(ops_with_files(scratch));
  const auto save = [&](const std::string& path, const char* name, int value) {
    ops.run("Save", ints({value}), attr("path", path), attr("names", name));
  };
  const auto load = [&](const char* path, const char* name) {
    return ops.run("Load", attr("path", path), attr("name", name));
  };
  const auto refusal = [&](const char* path, const char* name = "a") { return error_of([&] { load(path, name); }); };

  save("v1.5/adapter_model.safetensors", "a", 1);
  scratch.write("v1.5/._adapter_model.safetensors", "junk");
  CHECK(load("v1.5", "a") == ints({1}));
  save("v1.5/other.safetensors", "b", 2);
  check_error(refusal("v1.5"), Code::invalid_argument, "'other.safetensors'", "give the path of one");

  const auto index = [&](const std::string& text) { scratch.write("v1.5/model.safetensors.index.json", text); };
  index("\xef\xbb\xbf{\"weight_map\": {\"a\": \"adapter_model.safetensors\",\r\n\"b\": \"other.safetensors\"}}\r\n");
  CHECK(load("v1.5/", "b") == ints({2}));
  CHECK(load("v1.5/model.safetensors.index.json", "a") == ints({1}));
  check_error(refusal("v1.5", "c"), Code::not_found, "'c'", "'a', 'b'");
  const std::vector<co::StoredTensor> stored = co::inspect(scratch.path("v1.5"));
  REQUIRE(stored.size() == 2);
  CHECK((stored[1].name == "b" && stored[1].dtype == DType::i32 && stored[1].shape == Shape{1}));
  CHECK(stored[1].file == scratch.path("v1.5/other.safetensors"));

  index(R"({"weight_map": {"a": "gone.safetensors", "b": "../../x.safetensors"}})");
  check_error(refusal("v1.5"), Code::not_found, "v1.5/gone.safetensors");
  check_error(refusal("v1.5", "b"), Code::permission_denied, "leads out");
  index(R"({"weight_map": {"a": "other.safetensors"}})");
  check_error(error_of([&] { co::inspect(scratch.path("v1.5")); }), Code::data_loss, "not in its shard");
  for (const std::string& bad :
       std::vector<std::string>{"", "{", "[]", R"({"weight_map": {"a": 1}})", std::string(100'000, '[')}) {
    index(bad);
    check_error(refusal("v1.5"), Code::data_loss, "index.json: the index");
  }
  save("v1.5/model.safetensors", "a", 3);
  CHECK(load("v1.5", "a") == ints({3}));

  scratch.write("pytorch_model.bin", "");
  check_error(refusal("."), Code::not_found, "convert its PyTorch pickle");
  check_error(refusal("pytorch_model.bin"), Code::invalid_argument, ".npy or .safetensors");
  check_error(refusal("nowhere"), Code::not_found, "nowhere");
  check_error(refusal(".."), Code::permission_denied, "leads out");
}
