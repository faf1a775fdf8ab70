// What only large inputs reach: chunks, threads, reused buffers and BLAS.

#include "kernel/harness.hpp"

#include <dlfcn.h>

#include <cmath>

namespace {

using co::attr;
using co::DType;
using co::Shape;
using co::Tensor;

Tensor noise(const Shape& shape, int seed, DType dtype = DType::f32) {
  return run("RandomNormal", {}, {attr("shape", shape), attr("seed", seed), attr("dtype", dtype)});
}

/// Each element is its own place.
Tensor places(const Shape& shape, DType dtype = DType::i32) {
  return run("Range", {}, {attr("limit", shape.elements()), attr("dtype", dtype)}).reshaped(shape);
}

Tensor cast_to(const Tensor& x, DType dtype) { return run("Cast", {x}, {attr("dtype", dtype)}); }

/// Whether element `i` of an i32 tensor is `expected(i)` throughout.
bool follows(const Tensor& tensor, int (*expected)(int)) {
  int i = 0;
  for (const int value : tensor.values<int>()) {
    if (value != expected(i++)) return false;
  }
  return i > 0;
}

struct Case {
  const char* op;
  Inputs inputs;
  Attributes attributes{};
};

}  // namespace

TEST_CASE("Results do not depend on the number of threads") {
  const Tensor x = noise({601, 703}, 1);
  const Tensor row = noise({703}, 2);
  const Tensor flat = x.reshaped({x.size()});
  const std::vector<Case> cases{
      {"RandomUniform", {}, {attr("shape", x.shape())}},
      {"RandomNormal", {}, {attr("shape", x.shape())}},
      {"Tanh", {x}},
      {"Pow", {x, row}},
      {"Sum", {x}},
      {"Sum", {x}, {attr("axis", 0)}},
      {"Mean", {x}, {attr("axis", 1)}},
      {"ArgMin", {x}, {attr("axis", 0)}},
      {"Softmax", {x}},
      {"Softmax", {flat}},
      {"TopK", {x}, {attr("k", 9)}},
      {"TopK", {flat}, {attr("k", 9)}},
      {"MatMul", {x, x}, {attr("transpose_b", true)}},
  };
  for (const Case& c : cases) {
    INFO(c.op);
    const std::vector<Tensor> alone = TestDevice(1).run(c.op, c.inputs, c.attributes);
    CHECK(TestDevice(2).run(c.op, c.inputs, c.attributes) == alone);
    CHECK(TestDevice(7).run(c.op, c.inputs, c.attributes) == alone);
  }
}

TEST_CASE("Chunks meet without a gap, in the middle of rows too") {
  const Tensor x = places({601, 703});
  CHECK(follows(x, [](int i) { return i; }));
  CHECK(follows(run("Sub", {x, places({703})}), [](int i) { return i - (i % 703); }));
  CHECK(follows(run("Sub", {places({601, 1}), x}), [](int i) { return (i / 703) - i; }));
  CHECK(follows(cast_to(run("Add", {cast_to(x, DType::f32), Tensor::scalar(1.F)}), DType::i32),
                [](int i) { return i + 1; }));
  CHECK(follows(run("Transpose", {x}), [](int i) { return (i % 601 * 703) + (i / 601); }));
  CHECK(follows(run("Slice", {x}, {attr("begin", {1, 2}), attr("size", {-1, 700})}),
                [](int i) { return ((1 + (i / 700)) * 703) + 2 + (i % 700); }));
  CHECK(follows(run("Concat", {x, places({601, 1})}, {attr("axis", 1)}),
                [](int i) { return i % 704 == 703 ? i / 704 : i - (i / 704); }));
  CHECK(run("Gather", {x, places({703})}, {attr("axis", 1)}) == x);
  CHECK(run("Gather", {x, places({601})}) == x);
  CHECK(follows(run("Sum", {x}, {attr("axis", 0)}), [](int i) { return (601 * i) + (703 * 601 * 300); }));
  CHECK(follows(run("Sum", {x}, {attr("axis", 1)}), [](int i) { return 703 * ((703 * i) + 351); }));
  CHECK(follows(run("Mean", {x}, {attr("axis", 1)}), [](int i) { return (703 * i) + 351; }));
  CHECK(follows(run("Max", {places({61, 7001})}, {attr("axis", 1)}), [](int i) { return (7001 * i) + 7000; }));

  const Tensor hot = run("OneHot", {places({2501})}, {attr("depth", 2501), attr("dtype", DType::u8)});
  for (const int axis : {0, 1}) CHECK(run("ArgMax", {hot}, {attr("axis", axis)}) == places({2501}, DType::i64));
}

TEST_CASE("Long sums stay accurate") {
  const Tensor tenths = run("Fill", {}, {attr("shape", {1 << 20, 2}), attr("value", 0.1)});
  on_each_instruction_set([&] {
    CHECK(std::abs(run("Mean", {tenths}).item<float>() - 0.1F) < 1e-6F);
    const Tensor columns = run("Mean", {tenths}, {attr("axis", 0)});
    CHECK(std::abs(columns.values<float>()[1] - 0.1F) < 1e-6F);
  });
  CHECK(run("Sum", {run("Fill", {}, {attr("shape", 30000), attr("value", 1), attr("dtype", DType::f16)})}) ==
        Tensor::scalar<co::Float16>(30000));
}

TEST_CASE("An input that nobody else holds becomes the output, and a shared one is left alone") {
  for (const Shape& shape : {Shape{2, 3}, Shape{5, 3001}}) {
    const Tensor reals = noise(shape, 1);
    const Tensor integers = places(shape);
    const std::vector<Case> cases{
        {"Exp", {reals}},
        {"Neg", {integers}},
        {"Sub", {noise({shape[1]}, 2), reals}},
        {"Mul", {integers, integers}},
        {"Div", {noise({}, 2, DType::f16), noise(shape, 1, DType::f16)}},
        {"Select", {cast_to(integers, DType::boolean), noise({}, 2), reals}},
        {"Cast", {reals}, {attr("dtype", DType::i32)}},
        {"Softmax", {reals}},
        {"Reshape", {reals}, {attr("shape", -1)}},
    };
    for (const Case& c : cases) {
      INFO(c.op << " of " << to_string(shape));
      const Tensor& last = c.inputs.back();
      Inputs inputs = c.inputs;
      const std::byte* own = inputs.back().mutable_bytes().data();
      const Tensor expected = run(c.op, c.inputs, c.attributes);
      CHECK(inputs.back() == last);

      const Tensor result = TestDevice().run(c.op, std::move(inputs), c.attributes)[0];
      CHECK(result == expected);
      CHECK(result.bytes().data() == own);
    }
  }
}

TEST_CASE("A long op ends when its device stops") {
  const Tensor x = noise({600, 600}, 1);
  TestDevice device;
  device.stop();
  for (const Case& c : std::vector<Case>{{"Exp", {x}}, {"Sum", {x}}, {"MatMul", {x, x}}}) {
    CHECK(error_of([&] { device.run(c.op, c.inputs); }).code() == co::Code::cancelled);
  }
}

TEST_CASE("BLAS and the integer loops agree, tile by tile") {
  // Small whole numbers multiply exactly in any order.
  const std::vector<std::array<int, 3>> sizes{{530, 16, 1030}, {1, 70, 600}, {600, 70, 1}, {1, 5000, 1}, {90, 1, 90}};
  for (const auto& [m, k, n] : sizes) {
    for (const int form : {0, 1, 2, 3}) {
      INFO(m << " by " << k << " by " << n << ", form " << form);
      const Tensor a = make_tensor(DType::i32, {m, k}, Values::few, 1);
      const Tensor b = make_tensor(DType::i32, {k, n}, Values::few, 2);
      const Inputs given{form % 2 == 1 ? run("Transpose", {a}) : a, form / 2 == 1 ? run("Transpose", {b}) : b};
      const Attributes attributes{attr("transpose_a", form % 2), attr("transpose_b", form / 2)};
      const Tensor expected = run("MatMul", given, attributes);

      // With no part for tiles to play: a b v, for one vector v, worked from the right.
      const Tensor v = places({n});
      const auto times = [](const Tensor& x, const Tensor& y) {
        return run("Sum", {run("Mul", {x, y})}, {attr("axis", 1)});
      };
      CHECK(times(expected, v) == times(a, times(b, v)));
      for (const DType dtype : {DType::f32, DType::f64}) {
        CHECK(cast_to(run("MatMul", {cast_to(given[0], dtype), cast_to(given[1], dtype)}, attributes), DType::i32) ==
              expected);
      }
    }
  }
}

TEST_CASE("OpenBLAS gets no threads from us, and keeps those that the host gives it") {
  const std::size_t cores = co::detail::usable_cores();
  const Tensor x = cast_to(make_tensor(DType::i32, {600, 40}, Values::few, 1), DType::f32);
  const Tensor expected = run("MatMul", {x, x}, {attr("transpose_b", true)});
  CHECK(co::detail::usable_cores() == cores);

  void* library = dlopen("libopenblas.so.0", RTLD_LAZY | RTLD_NOLOAD);
  REQUIRE(library != nullptr);
  const auto get = reinterpret_cast<int (*)()>(dlsym(library, "openblas_get_num_threads"));
  const auto set = reinterpret_cast<void (*)(int)>(dlsym(library, "openblas_set_num_threads"));
  // The OpenMP build has no threads of its own, and reports what OpenMP would allow.
  const bool by_openmp = reinterpret_cast<int (*)()>(dlsym(library, "openblas_get_parallel"))() == 2;
  CHECK((by_openmp || get() == 1));

  set(2);
  const int hosts = get();
  CHECK(run("MatMul", {x, x}, {attr("transpose_b", true)}) == expected);
  CHECK(get() == hosts);
  set(1);
  dlclose(library);
}

TEST_CASE("More than 2^31 elements", "[.huge]") {
  constexpr std::int64_t size = (std::int64_t{1} << 31) + 6;
  const TestDevice device;
  Inputs inputs = device.run("Fill", {}, {attr("shape", {size / 2, 2}), attr("value", 2), attr("dtype", DType::u8)});
  inputs[0].mutable_values<std::uint8_t>()[size - 2] = 5;
  const Tensor x = device.run("Square", std::move(inputs))[0].reshaped({size});

  CHECK(run("ArgMax", {x}).item<std::int64_t>() == size - 2);
  CHECK(device.run("TopK", {x}, {attr("k", 2)})[1] == Tensor::of<std::int64_t>({2}, {size - 2, 0}));
  CHECK(run("Sum", {x}).item<std::uint8_t>() == ((4 * size) + 21) % 256);
  CHECK(run("Gather", {x, Tensor::scalar(size - 2)}).item<std::uint8_t>() == 25);
  CHECK(run("Slice", {x}, {attr("begin", size - 3), attr("size", -1)}) == Tensor::of<std::uint8_t>({3}, {4, 25, 4}));
}
