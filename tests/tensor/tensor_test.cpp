#include <coterie/tensor/attribute.hpp>
#include <coterie/tensor/tensor.hpp>

#include "support/catch.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

using co::Code;
using co::DType;
using co::Shape;
using co::Tensor;
using co::detail::read_attribute;

namespace {

template <class T>
concept HasValues = requires { std::declval<T>().template values<float>(); };
static_assert(HasValues<const Tensor&> && !HasValues<Tensor>, "the span would dangle");

template <class T>
co::Error refusal(const co::Attribute& attribute) {
  return error_of([&] { read_attribute<T>(attribute); });
}

}  // namespace

TEST_CASE("each dtype has one C++ type, size and name", "[dtype]") {
  for (std::size_t number = 0; number < co::detail::dtype_count; ++number) {
    const auto dtype = static_cast<DType>(number);
    CHECK(co::parse_dtype(to_string(dtype)) == dtype);
    co::detail::visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
      CHECK(co::dtype_of<T> == dtype);
      CHECK(sizeof(T) == size_of(dtype));
    });
  }
  CHECK(co::dtype_of<long long> == DType::i64);
  CHECK(co::parse_dtype("float32") == DType::f32);
  check_error(error_of([] { co::parse_dtype("f31"); }), Code::invalid_argument, "'f31'", "f32");
  check_error(error_of([] { Tensor::empty(static_cast<DType>(13), {}); }), Code::invalid_argument, "13");
}

TEST_CASE("a shape takes any integers, and copies by value", "[shape]") {
  const Shape small{2, std::size_t{3}, std::int8_t{4}};
  CHECK(small == Shape(std::vector<unsigned>{2, 3, 4}));
  CHECK(small.elements() == 24);
  CHECK(to_string(small) == "[2,3,4]");
  CHECK(Shape{}.elements() == 1);
  CHECK(Shape{} != Shape{1});
  CHECK(Shape{1, 0, 2}.elements() == 0);

  Shape large{1, 2, 3, 4, 5, 6, 7, 8, 9};
  const Shape copy = large;
  large.push_back(10);
  CHECK(to_string(copy) == "[1,2,3,4,5,6,7,8,9]");
  const Shape moved = std::move(large);
  CHECK(moved[9] == 10);
  check_error(error_of([&] { return small[3]; }), Code::out_of_range, "[2,3,4]", "axis 3");
}

TEST_CASE("a shape whose size could overflow is refused", "[shape][limits]") {
  const auto failure = [](const std::vector<std::int64_t>& extents) {
    return error_of([&] { return Shape(extents); });
  };
  constexpr std::int64_t most = std::int64_t{1} << 59;
  CHECK(Shape{most}.elements() == most);
  check_error(failure({2, -1}), Code::invalid_argument, "axis 1", "negative");
  check_error(failure({most + 1}), Code::invalid_argument, "overflows");
  check_error(failure({most, most}), Code::invalid_argument, "overflows");
  check_error(failure({0, most, 2}), Code::invalid_argument, "overflows");
  check_error(failure(std::vector<std::int64_t>(33, 1)), Code::invalid_argument, "32 axes");
}

TEST_CASE("a tensor holds what it was made of", "[tensor]") {
  const Tensor m = Tensor::of<float>({2, 2}, {1, 2, 3, 4});
  CHECK(m.dtype() == DType::f32);
  CHECK(m.shape() == Shape{2, 2});
  CHECK(m.size() == 4);
  CHECK(m.size_bytes() == 16);
  CHECK(std::ranges::equal(m.values<float>(), std::array{1.F, 2.F, 3.F, 4.F}));
  CHECK(Tensor::of<float>({2, 2}, std::vector<float>{1, 2, 3, 4}) == m);
  CHECK(Tensor::zeros(DType::i16, {3}) == Tensor::of<std::int16_t>({3}, {0, 0, 0}));
  CHECK(Tensor::scalar(3.5).item<double>() == 3.5);

  const std::array<std::byte, 2> bytes{std::byte{0}, std::byte{200}};
  CHECK(Tensor::from_bytes(DType::boolean, {2}, bytes) == Tensor::of<bool>({2}, {false, true}));

  check_error(error_of([] { Tensor::of<int>({2, 2}, {1, 2, 3}); }), Code::invalid_argument, "[2,2]", "3 were given");
  check_error(error_of([&] { m.values<int>(); }), Code::invalid_argument, "f32", "i32");
  check_error(error_of([&] { m.item<float>(); }), Code::invalid_argument, "has 4");
  check_error(error_of([&] { m.reshaped({3}); }), Code::invalid_argument, "[2,2]", "[3]");
}

TEST_CASE("no tensor differs from one with no elements", "[tensor][shapes]") {
  const Tensor none;
  const Tensor empty = Tensor::zeros(DType::f32, {1, 0, 2});
  CHECK_FALSE(none);
  CHECK(empty);
  CHECK(none == Tensor());
  CHECK(none != empty);
  CHECK(empty.values<float>().empty());
  check_error(error_of([&] { none.values<float>(); }), Code::invalid_argument, "holds nothing");
}

TEST_CASE("tensors are equal by dtype, shape and bytes", "[tensor]") {
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  CHECK(Tensor::scalar(nan) == Tensor::scalar(nan));
  CHECK(Tensor::scalar(0.F) != Tensor::scalar(-0.F));
  CHECK(Tensor::scalar(0.F) != Tensor::scalar(0));
  CHECK(Tensor::scalar(1) != Tensor::of<int>({1}, {1}));
}

TEST_CASE("copies share their bytes until one is written to", "[tensor]") {
  const Tensor original = Tensor::of<int>({4}, {1, 2, 3, 4});
  Tensor copy = original.reshaped({2, 2});
  CHECK(copy.bytes().data() == original.bytes().data());

  const std::span<int> values = copy.mutable_values<int>();
  values[0] = 9;
  CHECK(original == Tensor::of<int>({4}, {1, 2, 3, 4}));
  CHECK(copy == Tensor::of<int>({2, 2}, {9, 2, 3, 4}));
  CHECK(copy.mutable_values<int>().data() == values.data());
}

TEST_CASE("column-major values arrive logically equal", "[tensor][shapes]") {
  const Shape shape = GENERATE(Shape{}, Shape{5}, Shape{1, 0, 2}, Shape{2, 3}, Shape{70, 33}, Shape{33, 2, 65},
                               Shape{2, 3, 4, 5}, Shape{3, 1, 2, 4, 3, 2});
  std::vector<int> given(shape.elements());
  std::iota(given.begin(), given.end(), 0);

  std::vector<int> expected;
  for (const int position : given) {
    std::int64_t rest = position;
    std::int64_t source = 0;
    for (std::size_t axis = shape.rank(); axis-- > 0; rest /= shape[axis]) {
      source = (source * shape[axis]) + (rest % shape[axis]);
    }
    expected.push_back(static_cast<int>(source));
  }
  CAPTURE(to_string(shape));
  CHECK(Tensor::of<int>(shape, given, co::Order::column_major) == Tensor::of<int>(shape, expected));
}

TEST_CASE("an attribute is read as any type that keeps its value", "[attribute]") {
  using Integers = std::vector<std::int64_t>;
  using Reals = std::vector<double>;
  constexpr std::uint64_t huge = std::numeric_limits<std::uint64_t>::max();
  CHECK(read_attribute<bool>(co::attr("a", true)));
  CHECK_FALSE(read_attribute<bool>(co::attr("a", 0)));
  CHECK(read_attribute<int>(co::attr("a", std::size_t{7})) == 7);
  CHECK(read_attribute<std::uint64_t>(co::attr("a", huge)) == huge);
  CHECK(read_attribute<double>(co::attr("a", -3)) == -3.0);
  CHECK(read_attribute<float>(co::attr("a", co::Float16(0.5F))) == 0.5F);
  CHECK(read_attribute<std::string>(co::attr("a", "text")) == "text");
  CHECK(read_attribute<DType>(co::attr("a", DType::u8)) == DType::u8);
  CHECK(read_attribute<DType>(co::attr("a", "int64")) == DType::i64);
  CHECK(read_attribute<Shape>(co::attr("a", Shape{2, 3})) == Shape{2, 3});
  CHECK(read_attribute<Integers>(co::attr("a", {1, std::size_t{0}})) == Integers{1, 0});
  CHECK(read_attribute<Integers>(co::attr("a", {})).empty());
  CHECK(read_attribute<Integers>(co::attr("a", 4)) == Integers{4});
  CHECK(read_attribute<Reals>(co::attr("a", {1, 2.5})) == Reals{1, 2.5});
  CHECK(read_attribute<Reals>(co::attr("a", std::array{1, 2})) == Reals{1, 2});
}

TEST_CASE("an attribute of the wrong kind or range is named", "[attribute]") {
  check_error(refusal<bool>(co::attr("keep", 2)), Code::invalid_argument, "'keep'", "true or false", "2");
  check_error(refusal<int>(co::attr("k", 1.5)), Code::invalid_argument, "an integer", "a real number");
  check_error(refusal<std::int8_t>(co::attr("k", 128)), Code::invalid_argument, "-128 to 127");
  check_error(refusal<unsigned>(co::attr("k", -1)), Code::invalid_argument, "from 0", "-1");
  check_error(refusal<std::int64_t>(co::attr("k", ~std::uint64_t{0})), Code::invalid_argument, "past 2^63");
  check_error(refusal<double>(co::attr("x", "1")), Code::invalid_argument, "a string");
  check_error(refusal<std::string>(co::attr("s", DType::f32)), Code::invalid_argument, "a dtype");
  check_error(refusal<DType>(co::attr("dtype", static_cast<DType>(99))), Code::invalid_argument, "known dtype");
  check_error(refusal<Shape>(co::attr("shape", {1, 2.5})), Code::invalid_argument, "a list of integers");
}
