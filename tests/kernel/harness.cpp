#include "kernel/harness.hpp"

#include <cmath>
#include <cstdlib>
#include <limits>
#include <random>
#include <sstream>

#include <hwy/targets.h>
#include <rapidcheck.h>

namespace {

using co::DType;

int significant_digits(DType dtype) {
  if (dtype == DType::f16) return 11;
  if (dtype == DType::bf16) return 8;
  return dtype == DType::f32 ? 24 : 53;
}

long double least_positive(DType dtype) {
  if (dtype == DType::f16) return 0x1p-24L;
  if (dtype == DType::bf16) return 0x1p-133L;
  return dtype == DType::f32 ? 0x1p-149L : 0x1p-1074L;
}

long double draw_real(std::mt19937_64& random, Values values, bool specials) {
  constexpr long double infinity = std::numeric_limits<long double>::infinity();
  constexpr std::array special{
      0.0L,    -0.0L,   1.0L,   -1.0L, infinity, -infinity, std::numeric_limits<long double>::quiet_NaN(),
      1e-40L,  1e-310L, 1e-7L,  60.0L, -95.0L,   100.0L,    709.5L,
      -740.0L, 3e38L,   -1e300L};
  if (values == Values::wild && specials && random() % 8 == 0) return special[random() % special.size()];
  return (std::ldexp(static_cast<long double>(random()), -64) * 8) - 4;
}

long double draw_integer(std::mt19937_64& random, DType dtype) {
  const std::uint64_t top = std::uint64_t{1} << ((8 * size_of(dtype)) - 1);
  const std::array<std::uint64_t, 5> edges{0, 1, ~std::uint64_t{0}, top, top - 1};
  return static_cast<long double>(random() % 8 == 0 ? edges[random() % edges.size()] : random());
}

}  // namespace

const co::detail::Op& standard_op(std::string_view name) {
  static const co::Registry registry = co::Registry::standard();
  const co::detail::Op* op = co::detail::RegistryAccess::find(registry, name);
  if (op == nullptr) throw co::Error(co::Code::not_found, std::string(name));
  return *op;
}

TestDevice::TestDevice(std::size_t threads, std::size_t budget) {
  device_context_.device = "test";
  device_context_.allocator = std::make_shared<co::detail::Allocator>(budget);
  device_context_.threads = std::make_shared<co::detail::Threads>(threads);
}

std::vector<co::Tensor> TestDevice::run(std::string_view op, Inputs inputs, const Attributes& attributes) const {
  std::vector<co::Tensor> outputs(standard_op(op).outputs);
  invoke(standard_op(op), device_context_, {inputs, outputs, attributes});
  return outputs;
}

bool TestDevice::is_small(std::string_view op, Inputs inputs, const Attributes& attributes) const {
  return standard_op(op).is_small(co::Call(device_context_, {inputs, {}, attributes}), inputs);
}

co::Tensor run(std::string_view op, const Inputs& inputs, const Attributes& attributes) {
  const TestDevice device;
  device.is_small(op, inputs, attributes);  // it must accept whatever the kernel does
  return device.run(op, inputs, attributes)[0];
}

co::Error failure(std::string_view op, const Inputs& inputs, const Attributes& attributes) {
  return error_of([&] { run(op, inputs, attributes); });
}

void on_each_instruction_set(const std::function<void()>& body) {
  // Better instruction sets have lower bits.
  for (const std::int64_t disabled : {HWY_SSE4 - 1, HWY_AVX2 - 1, 0LL}) {
    INFO("instruction sets disabled: " << disabled);
    hwy::DisableTargets(disabled);
    body();
  }
}

void check_property(const std::function<void()>& property, int cases) {
  rc::detail::TestParams params = rc::detail::configuration().testParams;
  if (std::getenv("RC_PARAMS") == nullptr) {
    params.seed = 1;
    params.maxSuccess = cases;
  }
  on_each_instruction_set([&] {
    const auto result = rc::detail::checkTestable([&] { property(); }, rc::detail::TestMetadata(), params);
    std::ostringstream message;
    rc::detail::printResultMessage(result, message);
    INFO("seed " << params.seed << ": " << message.str());
    CHECK(result.template is<rc::detail::SuccessResult>());
    ++params.seed;
  });
}

std::int64_t draw(std::int64_t least, std::int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

bool is_real(DType dtype) { return dtype >= DType::f16; }

DType draw_dtype(Kinds kinds) {
  const auto between = [](DType first, DType last) {
    return static_cast<DType>(draw(static_cast<int>(first), static_cast<int>(last)));
  };
  if (kinds == Kinds::integers) return between(DType::i8, DType::u64);
  if (kinds == Kinds::reals || draw(0, 3) == 0) return between(DType::f16, DType::f64);
  return between(kinds == Kinds::all ? DType::boolean : DType::i8, DType::f64);
}

co::Shape draw_shape(int least_rank, int most_rank, std::int64_t longest) {
  Integers extents(static_cast<std::size_t>(draw(least_rank, most_rank)));
  for (std::int64_t& extent : extents) extent = draw(1, 4);
  if (!extents.empty() && draw(0, 1) == 1) {
    extents[static_cast<std::size_t>(draw(0, std::ssize(extents) - 1))] = draw(1, draw(0, 7) == 7 ? longest : 70);
  }
  return extents;
}

co::Shape draw_part_of(const co::Shape& whole) {
  if (draw(0, 2) == 0) return whole;
  co::Shape part;
  const auto skipped = draw(0, 1) * draw(0, static_cast<std::int64_t>(whole.rank()));
  for (const std::int64_t extent : std::span(whole.begin() + skipped, whole.end())) {
    part.push_back(draw(0, 2) == 0 ? 1 : extent);
  }
  return part;
}

std::int64_t draw_spelling(std::size_t axis, const co::Shape& shape) {
  return static_cast<std::int64_t>(axis) - (draw(0, 1) * static_cast<std::int64_t>(shape.rank()));
}

co::Tensor draw_tensor(DType dtype, const co::Shape& shape, Values values) {
  return make_tensor(dtype, shape, values, static_cast<std::uint64_t>(draw(0, 1'000'000)));
}

co::Tensor make_tensor(DType dtype, const co::Shape& shape, Values values, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  // Only some tensors have special values, or every long reduction would end in a NaN.
  const bool specials = seed % 2 == 0;
  std::vector<long double> elements(shape.elements());
  for (long double& element : elements) {
    if (dtype == DType::boolean) {
      element = static_cast<long double>(random() % 2);
    } else if (values == Values::few) {
      element = static_cast<long double>(random() % 7) - 3;
    } else {
      element = is_real(dtype) ? draw_real(random, values, specials) : draw_integer(random, dtype);
    }
  }
  return tensor_of(dtype, shape, elements);
}

std::vector<long double> exact_values(const co::Tensor& tensor) {
  std::vector<long double> exact(tensor.size());
  co::detail::visit_dtype(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    long double* next = exact.data();
    for (const T value : tensor.values<T>()) *next++ = static_cast<long double>(+value);
  });
  return exact;
}

co::Tensor tensor_of(DType dtype, const co::Shape& shape, const std::vector<long double>& values) {
  co::Tensor tensor = co::Tensor::empty(dtype, shape);
  if (values.size() != tensor.size()) throw co::Error(co::Code::internal, "the values do not fill the shape");
  co::detail::visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
    T* next = tensor.mutable_values<T>().data();
    for (const long double value : values) {
      if constexpr (std::is_integral_v<T>) {
        *next++ = value < 0 ? static_cast<T>(static_cast<std::int64_t>(value))
                            : static_cast<T>(static_cast<std::uint64_t>(value));
      } else {
        *next++ = static_cast<std::conditional_t<std::is_same_v<T, double>, double, float>>(value);
      }
    }
  });
  return tensor;
}

void expect_close(const co::Tensor& actual, const co::Tensor& expected, double roundings, double scale) {
  const auto fail = [&](const std::string& where) {
    RC_FAIL("got " + describe(actual) + "\nexpected " + describe(expected) + where);
  };
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) fail("");
  if (actual == expected) return;

  const DType dtype = actual.dtype();
  const std::vector<long double> got = exact_values(actual);
  const std::vector<long double> wanted = exact_values(expected);
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    const long double magnitude = std::max<long double>(std::abs(wanted[i]), scale);
    const long double step = std::max(std::ldexp(magnitude, 1 - significant_digits(dtype)), least_positive(dtype));
    if (is_real(dtype) && std::isfinite(wanted[i]) && std::abs(got[i] - wanted[i]) <= roundings * step) continue;
    std::ostringstream where;
    where.precision(20);
    where << "\nelement " << i << " is " << got[i] << ", not " << wanted[i];
    fail(where.str());
  }
}

std::string describe(const co::Tensor& tensor) {
  constexpr std::size_t most_shown = 24;
  std::ostringstream text;
  text << to_string(tensor.dtype()) << to_string(tensor.shape());
  const std::vector<long double> values = exact_values(tensor);
  for (const long double value : std::span(values).first(std::min(values.size(), most_shown))) text << ' ' << value;
  return text.str();
}
