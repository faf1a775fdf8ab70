// The edge rules and the errors that docs/ops.md states.

#include "kernel/harness.hpp"

#include <cmath>
#include <fstream>
#include <limits>
#include <set>

namespace {

using co::attr;
using co::Code;
using co::DType;
using co::Shape;
using co::Tensor;

using I32 = std::int32_t;
using I64 = std::int64_t;
using U64 = std::uint64_t;

constexpr float inf = std::numeric_limits<float>::infinity();
constexpr float no_number = std::numeric_limits<float>::quiet_NaN();
template <class T>
constexpr T least = std::numeric_limits<T>::min();
template <class T>
constexpr T most = std::numeric_limits<T>::max();
constexpr I64 enormous = I64{1} << 50;

template <class T>
Tensor list(std::initializer_list<T> values) {
  return Tensor::of<T>({values.size()}, values);
}

Tensor some(const Shape& shape, DType dtype = DType::f32) { return make_tensor(dtype, shape, Values::finite, 1); }
Tensor cast(const Tensor& x, DType dtype) { return run("Cast", {x}, {attr("dtype", dtype)}); }

}  // namespace

TEST_CASE("The reference lists exactly the standard ops, each with its attributes") {
  std::ifstream reference(COTERIE_OPS_REFERENCE);
  REQUIRE(reference.is_open());
  const auto quoted = [](const std::string& line, int column) {
    std::set<std::string> words;
    std::size_t start = 0;
    for (int i = 0; i < column; ++i) start = line.find('|', start + 1);
    const std::size_t end = line.find('|', start + 1);
    while ((start = line.find('`', start + 1)) < end) {
      const std::size_t close = line.find('`', start + 1);
      words.insert(line.substr(start + 1, close - start - 1));
      start = close;
    }
    return words;
  };

  std::multiset<std::string> listed;
  for (std::string line; std::getline(reference, line);) {
    if (!line.starts_with("| `")) continue;
    for (const std::string& name : quoted(line, 0)) {
      INFO(name);
      listed.insert(name);
      const auto& attributes = standard_op(name).attributes;
      REQUIRE(attributes.has_value());
      CHECK(quoted(line, 2) == std::set<std::string>(attributes->begin(), attributes->end()));
    }
  }
  const std::vector<std::string> names = co::Registry::standard().names();
  CHECK(listed == std::multiset<std::string>(names.begin(), names.end()));
}

TEST_CASE("A misspelt or missing attribute is refused") {
  check_error(failure("Sum", {some({2})}, {attr("axes", 0)}), Code::invalid_argument, "'axes'", "axis, keep_dims");
  check_error(failure("Cast", {some({2})}), Code::invalid_argument, "'dtype' is missing");
  check_error(failure("Fill", {}, {attr("shape", 2), attr("value", "x")}), Code::invalid_argument, "'value'");
}

TEST_CASE("Dtypes are never promoted") {
  for (const char* op : {"Add", "Less", "MatMul", "Concat"}) {
    check_error(failure(op, {some({2}), some({2}, DType::f64)}), Code::invalid_argument, "f32 and f64");
  }
  for (const char* op : {"Sqrt", "Exp", "Log", "Tanh", "Sigmoid", "Softmax"}) {
    check_error(failure(op, {some({2}, DType::i32)}), Code::invalid_argument, "floating-point numbers, not i32");
  }
  const Tensor truths = list({true, false});
  for (const char* op : {"Neg", "Sum", "Mean"}) {
    check_error(failure(op, {truths}), Code::invalid_argument, "takes numbers, not boolean");
  }
  for (const char* op : {"Add", "Pow", "MatMul"}) {
    check_error(failure(op, {truths, truths}), Code::invalid_argument, "takes numbers, not boolean");
  }
  check_error(failure("Select", {some({2}), some({2}), some({2})}), Code::invalid_argument, "boolean, not f32");
  check_error(failure("Select", {truths, some({2}), truths}), Code::invalid_argument, "f32 and boolean");
}

TEST_CASE("A shape error names the shapes") {
  CHECK(failure("MatMul", {some({2, 2}), some({3, 2})}).message() == "shapes [2,2] and [3,2] do not multiply");
  check_error(failure("MatMul", {some({2, 3}), some({3, 2})}, {attr("transpose_b", true)}), Code::invalid_argument,
              "[2,3] and [3,2] transposed");
  check_error(failure("MatMul", {some({2, 1, 1}), some({3, 1, 1})}), Code::invalid_argument, "[2,1,1] and [3,1,1]");
  check_error(failure("MatMul", {some({}), some({1, 1})}), Code::invalid_argument, "[] and [1,1]");
  check_error(failure("Add", {some({2, 3}), some({2})}), Code::invalid_argument, "[2,3] and [2] do not broadcast");
  check_error(failure("Select", {list({true}), some({2}), some({3})}), Code::invalid_argument, "[1], [2] and [3]");
  check_error(failure("Concat", {some({2, 3}), some({2, 4})}), Code::invalid_argument, "[2,3] and [2,4]", "axis 0");
  check_error(failure("Concat", {some({2, 3}), some({2})}, {attr("axis", 1)}), Code::invalid_argument, "[2,3] and [2]");
  check_error(failure("Reshape", {some({2, 3})}, {attr("shape", {4})}), Code::invalid_argument, "[2,3]", "[4]");
  check_error(failure("Reshape", {some({2, 3})}, {attr("shape", {4, -1})}), Code::invalid_argument, "[4,-1]");
  check_error(failure("Reshape", {some({0})}, {attr("shape", {0, -1})}), Code::invalid_argument, "[0,-1]");
  check_error(failure("Reshape", {some({2})}, {attr("shape", {-1, -1})}), Code::invalid_argument, "more than one");
  check_error(failure("TopK", {some({2, 3})}, {attr("k", 4)}), Code::invalid_argument, "k is 4", "[2,3]");
  check_error(failure("TopK", {some({2, 3})}, {attr("k", -1)}), Code::invalid_argument, "'k'");
}

TEST_CASE("A bad axis is refused") {
  for (const char* op : {"Sum", "Mean", "Max", "Min", "ArgMax", "ArgMin", "Concat"}) {
    for (const I64 axis : {I64{2}, I64{-3}, least<I64>, most<I64>}) {
      check_error(failure(op, {some({2, 3})}, {attr("axis", axis)}), Code::invalid_argument, "[2,3] has no axis");
    }
  }
  for (const char* op : {"Softmax", "TopK", "Concat"}) {
    check_error(failure(op, {some({})}), Code::invalid_argument, "[] has no axis");
  }
  check_error(failure("Sum", {some({2, 3})}, {attr("axis", {1, -1})}), Code::invalid_argument, "twice");
  for (const Integers& perm : {Integers{0}, Integers{1, -1}, Integers{0, 1, 0}, Integers{0, 2}}) {
    check_error(failure("Transpose", {some({2, 3})}, {attr("perm", perm)}), Code::invalid_argument, "[2,3]");
  }
}

TEST_CASE("An index out of range is an error") {
  for (const I64 index : {I64{3}, I64{-2}, least<I64>}) {
    const std::string text = "index " + std::to_string(index) + " is not in [0, 3)";
    check_error(failure("Gather", {some({3}), list<I64>({0, index})}), Code::out_of_range, text);
    check_error(failure("OneHot", {list<I64>({0, index})}, {attr("depth", 3)}), Code::out_of_range, text);
  }
  check_error(failure("Gather", {some({3}), list({-1})}), Code::out_of_range, "index -1");
  check_error(failure("Gather", {some({3}), some({1})}), Code::invalid_argument, "integers, not f32");
  check_error(failure("OneHot", {list({most<U64>})}, {attr("depth", 3)}), Code::out_of_range, "18446744073709551615");
  CHECK(run("OneHot", {list({-1, 1})}, {attr("depth", 2)}) == Tensor::of<float>({2, 2}, {0, 0, 0, 1}));

  for (const auto& [begin, size] :
       std::vector<std::pair<I64, I64>>{{-1, 1}, {4, -1}, {2, 2}, {0, -2}, {1, most<I64>}}) {
    check_error(failure("Slice", {some({3})}, {attr("begin", begin), attr("size", size)}), Code::out_of_range, "[3]");
  }
  check_error(failure("Slice", {some({3, 3})}, {attr("begin", 0), attr("size", 1)}), Code::invalid_argument, "[3,3]");
}

TEST_CASE("Integer arithmetic is defined for every input") {
  check_error(failure("Div", {list({1, 2}), list({1, 0})}), Code::invalid_argument, "integer division by zero");
  check_error(failure("Pow", {list({2}), list({-1})}), Code::invalid_argument, "negative power");
  CHECK(run("Div", {list({least<I32>, -7, 7}), list({-1, 2, -2})}) == list({least<I32>, -3, -3}));
  CHECK(run("Div", {list({least<I64>}), list<I64>({-1})}) == list({least<I64>}));
  CHECK(run("Abs", {list({least<I32>})}) == list({least<I32>}));
  CHECK(run("Pow", {list<I64>({0, -1, 2}), list<I64>({0, most<I64>, 64})}) == list<I64>({1, -1, 0}));
  CHECK(run("Mean", {list({most<I64>, most<I64> - 4})}) == Tensor::scalar(most<I64> - 2));
  CHECK(run("Mean", {list({most<U64>, most<U64> - 4})}) == Tensor::scalar(most<U64> - 2));
  CHECK(run("Mean", {list<I64>({-3, -4})}) == Tensor::scalar<I64>(-3));
}

TEST_CASE("Cast saturates at the very edge, and rounds only once") {
  CHECK(cast(list({no_number, inf, -inf, 0x1p31F, 0x1.fffffep30F, -1.9F}), DType::i32) ==
        list({0, most<I32>, least<I32>, most<I32>, 2147483520, -1}));
  CHECK(cast(list({0x1p64, -0.5, 0x1p63}), DType::u64) == list<U64>({most<U64>, 0, U64{1} << 63U}));
  // Each lies just past a tie, on which rounding it to f32 first would land.
  CHECK(cast(list({1 + 0x1p-11 + 0x1p-40}), DType::f16) == list<co::Float16>({1 + 0x1p-10F}));
  CHECK(cast(list<I64>({(I64{257} << 54) + 1}), DType::bf16) == list<co::BFloat16>({0x1.02p62F}));
}

TEST_CASE("A NaN wins wherever it lies") {
  on_each_instruction_set([] {
    for (const I64 length : {3, 16, 37, 2100}) {
      for (I64 place = 0; place < length; place += 1 + (length / 40)) {
        Tensor x = some({length});
        x.mutable_values<float>()[static_cast<std::size_t>(place)] = no_number;
        INFO(place << " of " << length);
        CHECK(std::isnan(run("Max", {x}).item<float>()));
        CHECK(run("ArgMin", {x}).item<I64>() == place);
        CHECK(TestDevice().run("TopK", {x})[1].item<I64>() == place);
      }
    }
  });
}

TEST_CASE("Zeros of either sign tie") {
  CHECK(TestDevice().run("TopK", {list({-1.F, -0.F, 0.F})}, {attr("k", 2)})[1] == list<I64>({1, 2}));
  CHECK(run("ArgMax", {list({-1.F, -0.F, 0.F})}, {attr("keep_dims", true)}) == list<I64>({1}));
}

TEST_CASE("Softmax bears large and masked inputs") {
  CHECK(run("Softmax", {list({1e30F, -inf, 1e30F, 0.F})}) == list({0.5F, 0.F, 0.5F, 0.F}));
}

TEST_CASE("A vector multiplies as a row on the left and a column on the right") {
  const Tensor m = Tensor::of<float>({2, 2}, {1, 2, 3, 4});
  CHECK(run("MatMul", {m, m}) == Tensor::of<float>({2, 2}, {7, 10, 15, 22}));
  CHECK(run("MatMul", {list({1.F, 10.F}), m}) == list({31.F, 42.F}));
  CHECK(run("MatMul", {m, list({1.F, 10.F})}) == list({21.F, 43.F}));
  CHECK(run("MatMul", {list({1, 2}), list({3, 4})}) == Tensor::scalar(11));
}

TEST_CASE("Empty tensors work, however long their other axes") {
  const Tensor x = Tensor::empty(DType::f32, {enormous, 0, 2});
  for (const char* op : {"Identity", "Exp", "Softmax"}) CHECK(run(op, {x}) == x);
  CHECK(run("Add", {x, some({2})}) == x);
  CHECK(run("Select", {list({true}), x, x}) == x);
  CHECK(run("Concat", {x, x}, {attr("axis", 1)}) == x);
  CHECK(run("MatMul", {x, some({2, 2})}) == x);
  CHECK(run("Gather", {x, list({1, 0})}, {attr("axis", 2)}) == x);
  CHECK(run("TopK", {x}, {attr("k", 2)}) == x);
  CHECK(cast(x, DType::i8).shape() == x.shape());
  CHECK(run("Transpose", {x}).shape() == Shape{2, 0, enormous});
  CHECK(run("Slice", {x}, {attr("begin", {1, 0, 2}), attr("size", {1, -1, -1})}).shape() == Shape{1, 0, 0});
  for (const char* op : {"Sum", "Mean", "Max", "ArgMax"}) {
    CHECK(run(op, {x}, {attr("axis", 2)}).shape() == Shape{enormous, 0});
  }
  CHECK(run("OneHot", {some({0}, DType::i32)}, {attr("depth", enormous)}).shape() == Shape{0, enormous});
  CHECK(run("RandomNormal", {}, {attr("shape", x.shape())}) == x);

  CHECK(run("Sum", {some({0, 2})}, {attr("axis", 0)}) == list({0.F, 0.F}));
  CHECK(run("MatMul", {some({2, 0}), some({0, 3})}) == Tensor::zeros(DType::f32, {2, 3}));
  CHECK(std::isnan(run("Mean", {x}).item<float>()));
  for (const char* op : {"Max", "Min", "ArgMax", "ArgMin"}) {
    check_error(failure(op, {some({0})}), Code::invalid_argument, "[0] has no element");
  }
  check_error(failure("Mean", {some({0}, DType::i32)}), Code::invalid_argument, "[0] has no integers");
}

TEST_CASE("Fill takes its dtype from its value, and refuses a value that does not fit") {
  const auto fill = [](auto value, Attributes attributes = {}) {
    attributes.insert(attributes.end(), {attr("shape", 2), attr("value", value)});
    return run("Fill", {}, attributes);
  };
  CHECK(fill(true) == list({true, true}));
  CHECK(fill(least<I64>) == list({least<I64>, least<I64>}));
  CHECK(fill(most<U64>) == list({most<U64>, most<U64>}));
  CHECK(fill(0.5) == list({0.5F, 0.5F}));
  CHECK(fill(2.0, {attr("dtype", "int32")}) == list({2, 2}));
  for (const double value : {1.5, 256.0, -1.0, double{no_number}}) {
    check_error(error_of([&] { fill(value, {attr("dtype", DType::u8)}); }), Code::invalid_argument, "u8 cannot hold");
  }
  check_error(error_of([&] { fill(-129, {attr("dtype", DType::i8)}); }), Code::invalid_argument, "i8 cannot hold -129");
}

TEST_CASE("Range is exact at the ends of the integers") {
  CHECK(run("Range", {}, {attr("start", least<I64>), attr("limit", most<I64>), attr("delta", most<I64>)}) ==
        list<I64>({least<I64>, -1, most<I64> - 1}));
  CHECK(run("Range", {}, {attr("start", most<I64>), attr("limit", least<I64>), attr("delta", least<I64>)}) ==
        list<I64>({most<I64>, -1}));
  CHECK(run("Range", {}, {attr("limit", -3)}) == list<I64>({}));
  CHECK(run("Range", {}, {attr("limit", 256), attr("dtype", DType::u8)}).size() == 256);
  check_error(failure("Range", {}, {attr("limit", 257), attr("dtype", DType::u8)}), Code::invalid_argument, "hold 256");
  check_error(failure("Range", {}, {attr("limit", 3), attr("delta", 0)}), Code::invalid_argument, "'delta'");
  check_error(failure("Range", {}, {attr("limit", no_number)}), Code::invalid_argument, "not finite");
}

TEST_CASE("An enormous result is refused, and is never taken for a small one") {
  const TestDevice device(1, 1 << 20);
  const Tensor column = some({2000, 1});
  const std::vector<std::tuple<const char*, Inputs, Attributes>> cases{
      {"Fill", {}, {attr("shape", enormous), attr("value", 1)}},
      {"RandomUniform", {}, {attr("shape", enormous)}},
      {"RandomNormal", {}, {attr("shape", enormous)}},
      {"Range", {}, {attr("limit", enormous)}},
      {"OneHot", {list({0})}, {attr("depth", enormous)}},
      {"Sum", {some({0, enormous})}, {attr("axis", 0)}},
      {"MatMul", {some({1 << 25, 0}), some({0, 1 << 25})}, {}},
      {"MatMul", {column, column}, {attr("transpose_b", true)}},
      {"Add", {column, some({2000})}, {}},
      {"Gather", {some({1, 2000}), Tensor::zeros(DType::i32, {200})}, {}},
  };
  for (const auto& c : cases) {
    INFO(std::get<0>(c));
    CHECK_FALSE(device.is_small(std::get<0>(c), std::get<1>(c), std::get<2>(c)));
    CHECK(error_of([&] { device.run(std::get<0>(c), std::get<1>(c), std::get<2>(c)); }).code() ==
          Code::resource_exhausted);
  }
  check_error(failure("Range", {}, {attr("start", least<I64>), attr("limit", most<I64>)}), Code::resource_exhausted);
  check_error(failure("Range", {}, {attr("limit", 1e300), attr("delta", 1e-300)}), Code::resource_exhausted);
  check_error(failure("OneHot", {list({0})}, {attr("depth", -1)}), Code::invalid_argument, "'depth'");
  check_error(failure("Concat", Inputs(40, some({I64{1} << 59, 0}))), Code::invalid_argument, "overflows");
  CHECK(device.is_small("Add", {some({2, 2}), some({2, 2})}));
  CHECK(device.is_small("MatMul", {some({2, 2}), some({2, 2})}));
}

TEST_CASE("Random numbers follow from their seed, and have their distribution") {
  constexpr int count = 40001;
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32, DType::f64}) {
    INFO(to_string(dtype));
    const auto draw_by = [&](const char* op, int seed) {
      return run(op, {}, {attr("shape", count), attr("seed", seed), attr("dtype", dtype)});
    };
    const auto share_below = [](const std::vector<long double>& values, double bound) {
      return static_cast<double>(std::ranges::count_if(values, [&](long double x) { return x < bound; })) / count;
    };
    const std::vector<long double> uniform = exact_values(draw_by("RandomUniform", 1));
    const std::vector<long double> normal = exact_values(draw_by("RandomNormal", 1));
    CHECK(share_below(uniform, 0) == 0);
    CHECK(share_below(uniform, 1) == 1);
    for (const double x : {0.125, 0.5, 0.75}) CHECK(std::abs(share_below(uniform, x) - x) < 0.01);
    for (const double x : {-2.0, -0.5, 0.0, 1.0}) {
      CHECK(std::abs(share_below(normal, x) - (std::erfc(-x / std::sqrt(2.0)) / 2)) < 0.01);
    }
    long double neighbours = 0;
    for (std::size_t i = 1; i < normal.size(); ++i) neighbours += normal[i - 1] * normal[i];
    CHECK(std::abs(neighbours / count) < 0.02);

    for (const char* op : {"RandomUniform", "RandomNormal"}) {
      CHECK(draw_by(op, 0) == run(op, {}, {attr("shape", count), attr("dtype", dtype)}));
      CHECK(draw_by(op, 0) != draw_by(op, 1));
    }
  }
  // The first number of SplitMix64 from state 0.
  CHECK(run("RandomUniform", {}, {attr("shape", 1), attr("dtype", DType::f64)}).item<double>() ==
        static_cast<double>(0xe220a8397b1dcdafU >> 11U) * 0x1p-53);
  check_error(failure("RandomNormal", {}, {attr("shape", 1), attr("dtype", DType::i32)}), Code::invalid_argument,
              "i32");
}
