// The ops of models and parameter servers, against plain loops in `long double`.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "kernel/harness.hpp"

namespace {

using co::attr;
using co::Code;
using co::DType;
using co::Shape;
using co::Tensor;
using Real = long double;
using Reals = std::vector<Real>;

Tensor any_of(const Shape& shape, DType dtype = DType::f32) { return make_tensor(dtype, shape, Values::finite, 1); }
Tensor indices_of(std::initializer_list<std::int64_t> values) {
  return Tensor::of<std::int64_t>({values.size()}, values);
}
std::size_t draw_size(std::int64_t least, std::int64_t most) { return static_cast<std::size_t>(draw(least, most)); }
bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

/// `x` with `change` applied to each of its lines along `axis`.
Reals along(const Tensor& x, std::size_t axis, const std::function<void(Reals&)>& change) {
  Reals values = exact_values(x);
  const auto length = static_cast<std::size_t>(x.shape()[axis]);
  const std::size_t inner = Shape(std::span(x.shape().begin() + axis + 1, x.shape().end())).elements();
  for (std::size_t first = 0; first < values.size(); ++first) {
    if (first / inner % length != 0) continue;
    Reals line(length);
    for (std::size_t i = 0; i < length; ++i) line[i] = values[first + (i * inner)];
    change(line);
    for (std::size_t i = 0; i < length; ++i) values[first + (i * inner)] = line[i];
  }
  return values;
}

Real total(const Reals& line, Real (*f)(Real)) {
  return std::transform_reduce(line.begin(), line.end(), 0.0L, std::plus(), f);
}
Real share_of(Real x, Real share) { return share == 0 ? 0 : x * share; }

struct AttentionCase {
  std::size_t batch, queries, keys, heads, group, depth, value_depth;
  bool causal;
};

Reals attend_plainly(const AttentionCase& c, const Reals& q, const Reals& k, const Reals& v) {
  Reals result;
  for (std::size_t line = 0; line < c.batch * c.queries * c.heads; ++line) {
    const std::size_t query = line / c.heads % c.queries, sample = line / c.heads / c.queries;
    const auto row = [&](std::size_t key) {
      return (((sample * c.keys) + key) * (c.heads / c.group)) + (line % c.heads / c.group);
    };
    Reals weights(c.causal ? c.keys - c.queries + query + 1 : c.keys);
    for (std::size_t key = 0; key < weights.size(); ++key) {
      const Real* own = &q[line * c.depth];
      weights[key] =
          std::exp(std::inner_product(own, own + c.depth, &k[row(key) * c.depth], 0.0L) / std::sqrt(Real(c.depth)));
    }
    for (std::size_t i = 0; i < c.value_depth; ++i) {
      Real sum = 0;
      for (std::size_t key = 0; key < weights.size(); ++key) sum += weights[key] * v[(row(key) * c.value_depth) + i];
      result.push_back(sum / std::reduce(weights.begin(), weights.end()));
    }
  }
  return result;
}

}  // namespace

TEST_CASE("The functions of models agree with <cmath>") {
  struct Case {
    const char* op;
    Real (*f)(Real);
    double roundings, scale;
    Attributes attributes{};
  };
  constexpr Real slope = std::numbers::sqrt2_v<Real> * std::numbers::inv_sqrtpi_v<Real>;
  const std::vector<Case> cases{
      {"Rsqrt", [](Real x) { return 1 / std::sqrt(x); }, 2, 0},
      {"Sin", [](Real x) { return std::sin(x); }, 4, 0x1p-4},
      {"Cos", [](Real x) { return std::cos(x); }, 4, 0x1p-4},
      {"Erf", [](Real x) { return std::erf(x); }, 4, 0},
      {"Silu", [](Real x) { return share_of(x, 1 / (1 + std::exp(-x))); }, 5, 0x1p-100},
      {"Gelu", [](Real x) { return share_of(x, std::erfc(-x / std::numbers::sqrt2_v<Real>) / 2); }, 5, 0x1p-4},
      {"Gelu",
       [](Real x) { return share_of(x, (1 + std::tanh(slope * (x + (0.044715L * x * x * x)))) / 2); },
       5,
       0x1p-4,
       {attr("approximate", true)}},
  };
  for (const Case& c : cases) {
    INFO(c.op);
    check_property(
        [&] {
          const Tensor x = draw_tensor(draw_dtype(Kinds::reals), draw_shape(0, 2, 1200), Values::wild);
          Reals expected = exact_values(x);
          std::ranges::transform(expected, expected.begin(), c.f);
          expect_close(run(c.op, {x}, c.attributes), tensor_of(x.dtype(), x.shape(), expected), c.roundings, c.scale);
        },
        60);
    check_error(failure(c.op, {any_of({2}, DType::i32)}), Code::invalid_argument, "floating-point");
  }
}

TEST_CASE("Gelu keeps its precision far out on the left") {
  const auto got = run("Gelu", {Tensor::scalar(-20.0)}).item<double>();
  CHECK(std::abs((got / (-10 * std::erfc(20 / std::numbers::sqrt2))) - 1) < 1e-12);
}

TEST_CASE("LayerNorm, RMSNorm and LogSoftmax agree with their formulas") {
  check_property(
      [] {
        const Tensor x = draw_tensor(draw_dtype(Kinds::reals), draw_shape(1, 3, 3000), Values::finite);
        const std::size_t last = x.shape().rank() - 1;
        const auto draw_factor = [&] {
          return draw_tensor(x.dtype(), draw(0, 3) == 0 ? Shape{} : Shape{x.shape()[last]}, Values::finite);
        };
        Inputs inputs{x, draw_factor(), draw_factor()};
        const bool centred = draw(0, 1) == 1;
        inputs.resize(draw_size(1, centred ? 3 : 2));
        const Reals scale = inputs.size() > 1 ? exact_values(inputs[1]) : Reals{1};
        const Reals bias = inputs.size() > 2 ? exact_values(inputs[2]) : Reals{0};
        const Reals normal = along(x, last, [&](Reals& line) {
          const Real mean = centred ? total(line, [](Real v) { return v; }) / Real(line.size()) : 0;
          for (Real& value : line) value -= mean;
          const Real deviation = std::sqrt((total(line, [](Real v) { return v * v; }) / Real(line.size())) + 0.25L);
          for (std::size_t i = 0; i < line.size(); ++i)
            line[i] = (line[i] / deviation * scale[i % scale.size()]) + bias[i % bias.size()];
        });
        const double roundings = is_half(x.dtype()) ? 1 : 8;
        expect_close(run(centred ? "LayerNorm" : "RMSNorm", inputs, {attr("epsilon", 0.25)}),
                     tensor_of(x.dtype(), x.shape(), normal), roundings, 4);

        const Reals logs = along(x, last, [](Reals& line) {
          const Real all = std::log(total(line, [](Real v) { return std::exp(v); }));
          for (Real& value : line) value -= all;
        });
        expect_close(run("LogSoftmax", {x}), tensor_of(x.dtype(), x.shape(), logs), roundings, 1);
      },
      60);

  constexpr float inf = std::numeric_limits<float>::infinity();
  CHECK(run("LogSoftmax", {Tensor::of<float>({3}, {1000, 0, -inf})}) == Tensor::of<float>({3}, {0, -1000, -inf}));
  CHECK(run("LayerNorm", {Tensor::of<float>({2}, {100001, 100003})}, {attr("epsilon", 0)}) ==
        Tensor::of<float>({2}, {-1, 1}));
  CHECK(run("LayerNorm", {any_of({3, 0})}).shape() == Shape{3, 0});
  check_error(failure("LayerNorm", {any_of({2, 3}), any_of({2})}), Code::invalid_argument, "scale of shape [2]");
  check_error(failure("LayerNorm", {any_of({3, 3}), any_of({3}), any_of({3, 1})}), Code::invalid_argument, "bias");
  check_error(failure("RMSNorm", {any_of({2})}, {attr("epsilon", -1)}), Code::invalid_argument, "'epsilon'");
  check_error(failure("RMSNorm", {any_of({})}), Code::invalid_argument, "no axis");
}

TEST_CASE("Sort and ArgSort are stable, along any axis and either way") {
  check_property([] {
    const Tensor x =
        draw_tensor(draw_dtype(Kinds::all), draw_shape(1, 2, 1500), draw(0, 1) == 0 ? Values::wild : Values::few);
    const std::size_t axis = draw_size(0, static_cast<std::int64_t>(x.shape().rank()) - 1);
    const bool descending = draw(0, 1) == 1;
    const auto before = [&](Real a, Real b) {
      if (descending) std::swap(a, b);
      return a < b || (std::isnan(b) && !std::isnan(a));
    };
    const Attributes attributes{attr("axis", draw_spelling(axis, x.shape())), attr("descending", descending)};
    const Reals order = along(x, axis, [&](Reals& line) {
      std::vector<std::size_t> places(line.size());
      std::iota(places.begin(), places.end(), 0);
      std::ranges::sort(places, [&](std::size_t a, std::size_t b) {
        return before(line[a], line[b]) || (!before(line[b], line[a]) && a < b);
      });
      line.assign(places.begin(), places.end());
    });
    expect_close(run("ArgSort", {x}, attributes), tensor_of(DType::i64, x.shape(), order));
    const Reals sorted = along(x, axis, [&](Reals& line) { std::ranges::sort(line, before); });
    expect_close(run("Sort", {x}, attributes), tensor_of(x.dtype(), x.shape(), sorted));
  });
  for (const DType dtype : {DType::i8, DType::i32, DType::i64, DType::u64, DType::f16, DType::f32, DType::f64}) {
    Reals expected = exact_values(any_of({700}, dtype));
    std::ranges::sort(expected);
    CHECK(exact_values(run("Sort", {any_of({700}, dtype)})) == expected);
  }
}

TEST_CASE("Cumsum and Split go along any axis") {
  check_property([] {
    const Tensor x = draw_tensor(draw_dtype(Kinds::numbers), draw_shape(1, 3, 400), Values::few);
    const std::size_t axis = draw_size(0, static_cast<std::int64_t>(x.shape().rank()) - 1);
    const co::Attribute which = attr("axis", draw_spelling(axis, x.shape()));
    // Unsigned integers wrap as the signed ones with their bits do.
    const Tensor signs = is_real(x.dtype()) ? x : run("Cast", {x}, {attr("dtype", DType::i8)});
    const auto running = [](Reals& line) { std::partial_sum(line.begin(), line.end(), line.begin()); };
    expect_close(run("Cumsum", {x}, {which}), tensor_of(x.dtype(), x.shape(), along(signs, axis, running)));
    expect_close(run("Cumsum", {x}), tensor_of(x.dtype(), {x.size()}, along(signs.reshaped({x.size()}), 0, running)));

    Inputs parts(draw_size(1, 5));
    for (std::size_t i = 0; i < parts.size(); ++i)
      parts[i] = run("Split", {x}, {which, attr("parts", parts.size()), attr("index", i)});
    expect_close(run("Concat", parts, {which}), x);
  });
  const Tensor five = indices_of({0, 1, 2, 3, 4});
  CHECK(run("Split", {five}, {attr("parts", 3), attr("index", 1)}) == indices_of({2, 3}));
  CHECK(run("Split", {five}, {attr("sizes", {1, 0, 4}), attr("index", 2)}) == indices_of({1, 2, 3, 4}));
  check_error(failure("Split", {five}, {attr("sizes", {1, 3}), attr("index", 0)}), Code::invalid_argument,
              "do not add up");
  check_error(failure("Split", {five}, {attr("sizes", {6, -1}), attr("index", 0)}), Code::invalid_argument,
              "do not add up");
  check_error(failure("Split", {five}, {attr("parts", 0), attr("index", 0)}), Code::out_of_range, "no part 0 of 0");
  check_error(failure("Split", {five}, {attr("index", 0)}), Code::invalid_argument, "'parts'");
  check_error(failure("Cumsum", {any_of({2}, DType::boolean)}), Code::invalid_argument, "numbers");
}

TEST_CASE("ScatterAdd and SegmentSum add every row that has an index") {
  check_property([] {
    const DType dtype = draw_dtype(Kinds::numbers);
    const std::size_t rows = draw_size(1, 9), width = draw_size(0, 40), count = draw_size(0, 30);
    const Tensor x = draw_tensor(dtype, {rows, width}, Values::few),
                 updates = draw_tensor(dtype, {count, width}, Values::few);
    const auto signs = [](const Tensor& t) { return exact_values(run("Cast", {t}, {attr("dtype", DType::i8)})); };
    Reals places(count), sums(x.size()), expected = signs(x);
    const Reals terms = signs(updates);
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t row = draw_size(0, static_cast<std::int64_t>(rows) - 1);
      places[i] = Real(row);
      for (std::size_t j = 0; j < width; ++j) sums[(row * width) + j] += terms[(i * width) + j];
    }
    std::ranges::transform(expected, sums, expected.begin(), std::plus());
    const Tensor indices = tensor_of(draw_dtype(Kinds::integers), {count}, places),
                 before = Tensor::from_bytes(dtype, x.shape(), x.bytes());
    expect_close(run("ScatterAdd", {x, indices, updates}), tensor_of(dtype, x.shape(), expected));
    expect_close(x, before);
    expect_close(run("SegmentSum", {updates, indices}, {attr("count", rows)}), tensor_of(dtype, x.shape(), sums));
  });
  const Tensor zeros = Tensor::zeros(DType::i64, {300});
  CHECK(exact_values(run("ScatterAdd", {Tensor::zeros(DType::bf16, {1}), zeros, tensor_of(DType::bf16, {}, {1})})) ==
        Reals{300});
  check_error(failure("ScatterAdd", {any_of({2, 3}), indices_of({2}), any_of({1, 3})}), Code::out_of_range, "index 2");
  check_error(failure("ScatterAdd", {any_of({2, 3}), indices_of({1}), any_of({2, 3})}), Code::invalid_argument,
              "broadcast to [1,3]");
  check_error(failure("ScatterAdd", {any_of({}), indices_of({0}), any_of({})}), Code::invalid_argument, "no axis");
  check_error(failure("SegmentSum", {any_of({2, 3}), indices_of({0})}, {attr("count", 1)}), Code::invalid_argument,
              "does not begin");
}

TEST_CASE("AssignSlice replaces a block, and nothing else") {
  check_property([] {
    const Tensor x = draw_tensor(draw_dtype(Kinds::all), draw_shape(0, 4), Values::finite);
    Integers begin, size;
    for (const std::int64_t extent : x.shape()) {
      const bool whole = draw(0, 1) == 0;
      begin.push_back(whole ? 0 : draw(0, extent));
      size.push_back(whole ? extent : draw(0, extent - begin.back()));
    }
    const Attributes box{attr("begin", begin), attr("size", size)};
    const Tensor value = draw_tensor(x.dtype(), size, Values::finite);
    const Tensor changed = run("AssignSlice", {x, value}, {box[0]});
    expect_close(run("Slice", {changed}, box), value);
    expect_close(run("AssignSlice", {changed, run("Slice", {x}, box)}, box), x);
  });
  CHECK(run("AssignSlice", {indices_of({1, 2, 3}), indices_of({9})}, {attr("begin", 1), attr("size", -1)}) ==
        indices_of({1, 9, 9}));
  CHECK(run("AssignSlice", {Tensor::zeros(DType::i64, {2, 2}), indices_of({7, 8})}, {attr("begin", {1, 0})}) ==
        indices_of({0, 0, 7, 8}).reshaped({2, 2}));
  check_error(failure("AssignSlice", {any_of({3}), any_of({2})}, {attr("begin", 2)}), Code::out_of_range,
              "within shape [3]");
}

TEST_CASE("Attention agrees with its formula") {
  check_property(
      [] {
        const DType dtype = draw_dtype(Kinds::reals);
        AttentionCase c{draw_size(1, 2),
                        draw(0, 5) == 0 ? draw_size(60, 70) : draw_size(1, 11),
                        0,
                        0,
                        draw_size(1, 2),
                        draw_size(1, 19),
                        draw_size(1, 19),
                        draw(0, 2) != 0};
        c.keys = (c.causal ? c.queries : 1) + draw_size(0, 20);
        c.heads = c.group * draw_size(1, 2);
        const Tensor q = draw_tensor(dtype, {c.batch, c.queries, c.heads * c.depth}, Values::finite);
        const Tensor k = draw_tensor(dtype, {c.batch, c.keys, c.heads / c.group * c.depth}, Values::finite);
        const Tensor v = draw_tensor(dtype, {c.batch, c.keys, c.heads / c.group * c.value_depth}, Values::finite);
        const Reals expected = attend_plainly(c, exact_values(q), exact_values(k), exact_values(v));
        expect_close(run("Attention", {q, k, v}, {attr("heads", c.heads), attr("causal", c.causal)}),
                     tensor_of(dtype, {c.batch, c.queries, c.heads * c.value_depth}, expected), is_half(dtype) ? 1 : 32,
                     4);
      },
      30);

  const Tensor values = Tensor::of<float>({2, 1}, {2, 4});
  CHECK(run("Attention", {values, values, values}, {attr("scale", 0)}) == Tensor::of<float>({2, 1}, {2, 3}));
  CHECK(run("Attention", {any_of({0, 4}), any_of({0, 4}), any_of({0, 4})}).shape() == Shape{0, 4});
  const auto misfit = [](const Shape& q, const Shape& k, const Shape& v, int heads) {
    return failure("Attention", {any_of(q), any_of(k), any_of(v)}, {attr("heads", heads)});
  };
  check_error(misfit({4}, {4}, {4}, 1), Code::invalid_argument, "positions");
  check_error(misfit({1, 4}, {2, 4}, {3, 4}, 1), Code::invalid_argument, "a value for each key");
  check_error(misfit({1, 4}, {1, 4}, {1, 4}, 3), Code::invalid_argument, "into 3 heads");
  check_error(misfit({1, 4}, {1, 4}, {1, 4}, 0), Code::invalid_argument, "into 0 heads");
  check_error(misfit({1, 6}, {1, 4}, {1, 4}, 3), Code::invalid_argument, "divides 3");
  check_error(misfit({2, 4}, {1, 4}, {1, 4}, 1), Code::invalid_argument, "would see none");
}

TEST_CASE("A product with a few rows or one column is right in every layout, with any number of threads") {
  check_property(
      [] {
        const DType dtype = draw_dtype(Kinds::reals);
        std::size_t m = draw_size(1, 9), n = draw_size(16, 150);
        const std::size_t k = draw_size(30, 70), batch = draw_size(1, 2);
        if (draw(0, 2) == 0) m = std::exchange(n, 1);
        const bool flip_a = draw(0, 1) == 1, flip_b = draw(0, 1) == 1;
        const Tensor a = draw_tensor(dtype, {m, k}, Values::few), b = draw_tensor(dtype, {batch, k, n}, Values::few);
        const Reals left = exact_values(a), right = exact_values(b);
        Reals expected(batch * m * n);
        for (std::size_t i = 0; i < expected.size(); ++i) {
          for (std::size_t l = 0; l < k; ++l)
            expected[i] += left[(i / n % m * k) + l] * right[(((i / n / m * k) + l) * n) + (i % n)];
        }
        const Inputs stored{flip_a ? run("Transpose", {a}) : a,
                            flip_b ? run("Transpose", {b}, {attr("perm", {0, 2, 1})}) : b};
        expect_close(run("MatMul", stored, {attr("transpose_a", flip_a), attr("transpose_b", flip_b)}),
                     tensor_of(dtype, {batch, m, n}, expected));
      },
      60);

  const Tensor wide = run("RandomNormal", {}, {attr("shape", {1501, 1501})}), row = any_of({1501});
  for (const bool transposed : {false, true}) {
    const auto product = [&](std::size_t threads) {
      return TestDevice(threads).run("MatMul", {row, wide}, {attr("transpose_b", transposed)})[0];
    };
    CHECK(product(1) == product(3));
  }
  on_each_instruction_set([] {
    Reals weights(std::size_t{80} * 80, 1);
    weights[3] = std::numeric_limits<Real>::infinity();
    const Reals got = exact_values(
        run("MatMul", {tensor_of(DType::f16, {80}, Reals(80, 0x1p-4)), tensor_of(DType::f16, {80, 80}, weights)}));
    CHECK((got[2] == 5 && std::isinf(got[3])));
  });
}
