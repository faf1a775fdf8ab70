// Operators, descriptions, the lines in errors, declared attributes, and ops on local tensors.

#include <sstream>

#include "model/tensors.hpp"

namespace {

std::string at_line(int line) { return std::string(__FILE__) + ":" + std::to_string(line); }

co::Async<Tensor> scale_later(co::Call& call) { co_return Tensor::scalar(call.attr("scale", 1)); }

}  // namespace

TEST_CASE("operators take handles, tensors, and numbers in the handle's dtype") {
  const Cluster cluster(2);
  const Handle x = cluster.worker(0).put(floats({1, 2})), y = cluster.worker(1).put(floats({4, 8}));
  CHECK(cluster.fetch(((x + y) * 2) - (y / x)) == floats({6, 16}));
  CHECK(cluster.fetch(1 - (4.0 / -x)) == floats({5, 3}));
  CHECK(cluster.fetch(floats({1, 1}) - (x * floats({3, 4}))) == floats({-2, -7}));
  CHECK((floats({1, 1}) + y).device() == cluster.worker(1));
  CHECK(cluster.fetch(co::ops::maximum(x, 1.5)) == floats({1.5, 2}));
  Handle sum = x;
  (((sum += y) *= 3) -= 1) /= 2;
  CHECK(cluster.fetch(sum) == floats({7, 14.5}));
  CHECK(cluster.fetch(x) == floats({1, 2}));

  for (const DType dtype : {DType::u8, DType::i64, DType::bf16, DType::f64})
    CHECK(cluster.fetch(co::ops::cast(x, dtype) * 4) == cluster.fetch(co::ops::cast(y, dtype).to(x.device())));
  check_error(cluster.error_of((co::ops::cast(x, DType::i32) * 0.5).fetch()), Code::invalid_argument,
              "i32 cannot hold 0.5");
  const co::Function halve = cluster.ctx.trace("halve", [](const Handle& any) { return any / 2; });
  CHECK(cluster.fetch(halve(x)) == floats({0.5, 1}));
  CHECK(cluster.fetch(halve(ints({7}))) == ints({3}));
}

TEST_CASE("the typed ops can still be taken by address") {
  const Cluster cluster(1);
  const Handle x = cluster.worker(0).put(matrix_m());
  Handle (*const add)(const Handle&, const Handle&) = co::ops::add;
  Handle (*const matmul)(const Handle&, const Tensor&, co::ops::MatMulOptions) = co::ops::matmul;
  Handle (*const neg)(const Handle&) = co::ops::neg;
  const std::function<Handle(const Handle&)> relu = co::ops::relu;
  CHECK(cluster.fetch(relu(add(x, neg(x)))) == Tensor::zeros(DType::f32, {2, 2}));
  CHECK(cluster.fetch(matmul(x, matrix_m(), {})) == m_times_m());
  const std::vector terms{x, x};
  CHECK(cluster.fetch(std::accumulate(terms.begin(), terms.end(), x, co::ops::sub<Handle>)) == cluster.fetch(-x));
  CHECK(cluster.fetch(co::ops::matmul<Handle>(x, x)) == m_times_m());
}

TEST_CASE("each typed op of models runs its op") {
  namespace ops = co::ops;
  const Cluster cluster(1);
  const Tensor values = Tensor::of<float>({2, 2}, {4, 1, 2, 3}), row = floats({2, 3}), zeros = ints({0, 0});
  const Handle x = cluster.worker(0).put(values);
  const co::LocalOps local;
  const std::vector<std::pair<Handle, Tensor>> cases{
      {ops::rsqrt(x), local.run("Rsqrt", values)},
      {ops::sin(x), local.run("Sin", values)},
      {ops::cos(x), local.run("Cos", values)},
      {ops::erf(x), local.run("Erf", values)},
      {ops::silu(x), local.run("Silu", values)},
      {ops::gelu(x), local.run("Gelu", values)},
      {ops::gelu_tanh(x), local.run("Gelu", values, attr("approximate", true))},
      {ops::log_softmax(x), local.run("LogSoftmax", values)},
      {ops::layer_norm(x, 2), local.run("LayerNorm", values, attr("epsilon", 2))},
      {ops::layer_norm(x, row, row), local.run("LayerNorm", values, row, row)},
      {ops::rms_norm(x), local.run("RMSNorm", values)},
      {ops::rms_norm(x, row), local.run("RMSNorm", values, row)},
      {ops::split(x, 2, 1)[1], floats({1, 3}).reshaped({2, 1})},
      {ops::split_sizes(x, {0, 2})[1], values},
      {ops::cumsum(x), floats({4, 5, 7, 10})},
      {ops::cumsum(x, 0), floats({4, 1, 6, 4}).reshaped({2, 2})},
      {ops::sort(x), floats({1, 4, 2, 3}).reshaped({2, 2})},
      {ops::arg_sort(x, 0, true), Tensor::of<std::int64_t>({2, 2}, {0, 1, 1, 0})},
      {ops::scatter_add(x, zeros, x), floats({10, 5, 2, 3}).reshaped({2, 2})},
      {ops::segment_sum(x, zeros, 1), floats({6, 4}).reshaped({1, 2})},
      {ops::assign_slice(x, {0, 0}, row), floats({2, 3, 2, 3}).reshaped({2, 2})},
      {ops::attention(x, x, values, {.heads = 2, .causal = false, .scale = 0}), floats({3, 2, 3, 2}).reshaped({2, 2})},
  };
  for (const auto& [handle, expected] : cases) CHECK(cluster.fetch(handle) == expected);
}

TEST_CASE("a dtype and a shape come without the elements") {
  const Cluster cluster(1);
  const Handle large = co::ops::fill(cluster.worker(0), {1024, 3, 1024}, 1, DType::bf16);
  CHECK(cluster.wait(large.dtype()) == DType::bf16);
  CHECK(cluster.wait(large.shape()) == Shape{1024, 3, 1024});
  CHECK(cluster.wait(co::ops::sum(large).shape()) == Shape{});
  check_error(cluster.error_of(co::ops::reshape(large, {5}).shape()), Code::invalid_argument, "Reshape");
  check_error(error_of([] { std::ignore = Handle().shape(); }), Code::failed_precondition, "empty");
  cluster.wait(cluster.ctx.sync());
}

TEST_CASE("an op's error names the line that issued it") {
  const Cluster cluster(2);
  const Handle two = cluster.worker(0).put(ints({1, 2})), three = cluster.worker(0).put(ints({1, 2, 3}));
  const co::Variable table = cluster.worker(0).variable("table", two);
  Handle changed = two;
  const std::vector<std::pair<int, Handle>> cases{
      {__LINE__, cluster.worker(0).run("Add", two, three)},
      {__LINE__, cluster.ctx.local().run(std::string("Exp"), two)},
      {__LINE__, two + three},
      {__LINE__, 0.5 * two},
      {__LINE__, changed -= three},
      {__LINE__, co::ops::mul(two, three)},
      {__LINE__, co::ops::matmul(two, three)},
      {__LINE__, co::ops::reshape(two, {3})},
      {__LINE__, co::ops::gelu(two)},
      {__LINE__, table.scatter_add(three, three)},
  };
  for (const auto& [line, failed] : cases) {
    // It is the first failure that is named, wherever it is seen.
    const co::Error error = cluster.error_of((failed.to(cluster.worker(1)) + 1).fetch());
    CHECK(error.where() == "at " + at_line(line));
    CHECK(std::string(error.what()).ends_with(error.message() + " (issued at " + at_line(line) + ")"));
  }
  CHECK(cluster.error_of(co::ops::exp(two + two).fetch()).where() == "after " + at_line(__LINE__));
  const int dropped = (two / three, __LINE__);
  CHECK(cluster.error_of(cluster.ctx.sync()).where() == "at " + at_line(dropped));
}

TEST_CASE("the error of a traced op names its line and its function") {
  const Cluster cluster(1, {.mode = GENERATE(co::Mode::async, co::Mode::sync)});
  const int line = __LINE__ + 3;
  const co::Function inner = cluster.ctx.trace("inner", [](const Handle& a, const Handle& b) {
    const Handle twice = a + a;
    const Handle sum = twice + b;
    return sum * sum;
  });
  const co::Function outer = cluster.ctx.trace("outer", [&](const Handle& a, const Handle& b) { return -inner(a, b); });
  for (const std::int64_t size : {2, 1 << 20}) {
    const Handle x = co::ops::fill(cluster.worker(0), {size}, 1);
    for (const co::Function& function : {inner, outer})
      CHECK(cluster.error_of(function(x, ints({1, 2, 3})).fetch()).where() ==
            "at " + at_line(line) + " in function 'inner'");
  }
}

TEST_CASE("an op that declares its attributes refuses others") {
  co::ServerOptions options;
  options.ops.add("Plain", [](co::Call& call) { return Tensor::scalar(call.attr("scale", 1)); },
                  {.attributes = {"scale", "bias"}});
  options.ops.add("Later", scale_later, {.attributes = {"scale", "bias"}});
  const Cluster cluster(1, {}, options);
  const char* op = GENERATE("Plain", "Later");
  CHECK(cluster.fetch(cluster.worker(0).run(op, attr("scale", 3))) == number(3));
  check_error(cluster.error_of(cluster.worker(0).run(op, attr("scael", 3)).fetch()), Code::invalid_argument, "'scael'",
              "scale, bias");
}

TEST_CASE("tensors take over vectors, convert back, and print") {
  std::vector<float> values{1, 2, 3, 4};
  const float* memory = values.data();
  check_error(error_of([&] { Tensor::adopt({3}, std::move(values)); }), Code::invalid_argument, "4 were given");
  Tensor tensor = Tensor::adopt({2, 2}, std::move(values));  // NOLINT(bugprone-use-after-move): a refusal leaves them
  CHECK(tensor.mutable_values<float>().data() == memory);
  CHECK(tensor.to_vector<float>() == std::vector<float>{1, 2, 3, 4});
  CHECK(Tensor::adopt(std::vector<int>()) == Tensor::zeros(DType::i32, {0}));
  check_error(error_of([&] { tensor.to_vector<int>(); }), Code::invalid_argument, "f32");
  std::ostringstream text;
  text << tensor << ' ' << tensor.shape() << ' ' << tensor.dtype();
  CHECK(text.str() == "f32[2,2] [[1, 2], [3, 4]] [2,2] f32");
}

TEST_CASE("local ops run on the caller's tensors") {
  co::Registry registry = co::Registry::standard();
  registry.add("Later", scale_later)
      .add("Mail", [](co::Call& call) { call.mailbox("box"); })
      .add("Meet", [](co::Call& call) { call.rendezvous(); });
  const co::LocalOps ops(registry, 2);
  CHECK(ops.run("MatMul", matrix_m(), matrix_m()) == m_times_m());
  CHECK(ops.run<2>("TopK", floats({1, 5, 3}), attr("k", 2))[0] == floats({5, 3}));
  CHECK(ops.run("Concat", std::vector{ints({1}), ints({2})}) == ints({1, 2}));
  Tensor large = ramp(1U << 22U);
  const Tensor negated = ops.run("Neg", large);
  const int* memory = large.values<int>().data();
  const Tensor reused = ops.run("Neg", std::move(large));
  CHECK((reused == negated && reused.values<int>().data() == memory));

  check_error(error_of([&] { ops.run("Nothing"); }), Code::not_found, "Nothing");
  check_error(error_of([&] { ops.run("Add", number(1)); }), Code::invalid_argument, "needs 2 inputs");
  check_error(error_of([&] { ops.run("Neg", number(1), number(1)); }), Code::invalid_argument, "at most 1");
  check_error(error_of([&] { ops.run("Neg", Tensor()); }), Code::invalid_argument, "holds nothing");
  check_error(error_of([&] { ops.run("TopK", ints({1})); }), Code::invalid_argument, "run<2>");
  check_error(error_of([&] { ops.run("Exp", number(1)); }), Code::invalid_argument, "Exp: ");
  check_error(error_of([&] { ops.run("Later"); }), Code::unimplemented, "Context::local");
  for (const char* op : {"Mail", "Meet"})
    check_error(error_of([&] { ops.run(op); }), Code::failed_precondition, "context");
}
