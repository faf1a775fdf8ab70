#pragma once

// Runs standard ops, draws their inputs, and compares their results with references.

#include <coterie/kernel/registry.hpp>

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "support/catch.hpp"

using Inputs = std::vector<co::Tensor>;
using Attributes = std::vector<co::Attribute>;
using Integers = std::vector<std::int64_t>;

const co::detail::Op& standard_op(std::string_view name);

class TestDevice {
 public:
  explicit TestDevice(std::size_t threads = 2, std::size_t budget = 0);

  std::vector<co::Tensor> run(std::string_view op, Inputs inputs, const Attributes& attributes = {}) const;
  void stop() { device_context_.stopping = true; }
  bool is_small(std::string_view op, Inputs inputs, const Attributes& attributes = {}) const;

 private:
  co::detail::DeviceContext device_context_;
};

/// The op's first output. The caller still holds the inputs, so they are not overwritten.
co::Tensor run(std::string_view op, const Inputs& inputs, const Attributes& attributes = {});
co::Error failure(std::string_view op, const Inputs& inputs, const Attributes& attributes = {});

/// Checks a RapidCheck property, from a fixed seed unless `RC_PARAMS` gives one, on each instruction set in turn.
void check_property(const std::function<void()>& property, int cases = 120);

/// Calls `body` once for each instruction set that the vector loops have and this processor runs, or for a lesser one.
void on_each_instruction_set(const std::function<void()>& body);

// What follows up to `describe` is for use inside a property.

enum class Kinds : std::uint8_t { reals, numbers, integers, all };
enum class Values : std::uint8_t {
  /// Integers of the full range; reals in [-4, 4], zeros of both signs, infinities, NaNs and the very large and small.
  wild,
  /// Reals in [-4, 4]; integers as for `wild`.
  finite,
  /// Whole numbers from -3 to 3, so that there are many ties.
  few,
};

/// From `least` to `most`.
std::int64_t draw(std::int64_t least, std::int64_t most);
co::DType draw_dtype(Kinds kinds);
/// A shape that is not empty. Now and then one axis is as long as `longest`.
co::Shape draw_shape(int least_rank, int most_rank, std::int64_t longest = 70);
/// A shape that broadcasts to `whole`.
co::Shape draw_part_of(const co::Shape& whole);
/// `axis` as it is, or counted from the back.
std::int64_t draw_spelling(std::size_t axis, const co::Shape& shape);
co::Tensor draw_tensor(co::DType dtype, const co::Shape& shape, Values values);

/// Fails the property unless the dtypes and shapes agree and each element is within `roundings` roundings of the
/// expected one, or of `scale` if that is greater. NaNs match each other, and zeros of either sign.
void expect_close(const co::Tensor& actual, const co::Tensor& expected, double roundings = 0, double scale = 0);

std::string describe(const co::Tensor& tensor);

template <>
struct Catch::StringMaker<co::Tensor> {
  static std::string convert(const co::Tensor& tensor) { return describe(tensor); }
};

bool is_real(co::DType dtype);
co::Tensor make_tensor(co::DType dtype, const co::Shape& shape, Values values, std::uint64_t seed);

/// The elements in a type that holds those of every dtype exactly.
std::vector<long double> exact_values(const co::Tensor& tensor);
/// Reals are rounded. Integers wrap, and must be whole numbers from -2^63 to 2^64.
co::Tensor tensor_of(co::DType dtype, const co::Shape& shape, const std::vector<long double>& values);
