// The ops that combine elements along an axis, against xtensor.

#include "kernel/reference.hpp"

using namespace reference;

namespace {

/// Places in a row, best first: NaNs, then by `sign` times the value, then by place.
Sizes ranked(const Real* row, std::size_t length, int sign) {
  Sizes order(length);
  std::iota(order.begin(), order.end(), 0);
  const auto rank = [&](std::size_t i) {
    return std::tuple(!std::isnan(row[i]), std::isnan(row[i]) ? 0 : -sign * row[i], i);
  };
  std::ranges::sort(order, [&](std::size_t a, std::size_t b) { return rank(a) < rank(b); });
  return order;
}

struct Reduction {
  Sizes axes;
  Shape shape;
  Attributes attributes;
};

Reduction draw_reduction(const Shape& shape) {
  const bool all = draw(0, 3) == 0;
  const bool keep_dims = draw(0, 1) == 1;
  Reduction reduction{{}, {}, {attr("keep_dims", keep_dims)}};
  Integers spelt;
  for (std::size_t axis = 0; axis < shape.rank(); ++axis) {
    const bool reduced = all || draw(0, 1) == 1;
    if (reduced) reduction.axes.push_back(axis);
    if (reduced) spelt.insert(spelt.begin(), draw_spelling(axis, shape));
    if (keep_dims || !reduced) reduction.shape.push_back(reduced ? 1 : shape[axis]);
  }
  if (!all) reduction.attributes.push_back(spelt.size() == 1 ? attr("axis", spelt[0]) : attr("axis", spelt));
  return reduction;
}

/// A product as xtensor's broadcasting and sum give it: `[..., m, k, 1]` times `[..., 1, k, n]`, summed over `k`.
template <class T>
xt::xarray<T> product(xt::xarray<T> a, xt::xarray<T> b) {
  Sizes a_shape(a.shape().begin(), a.shape().end());
  Sizes b_shape(b.shape().begin(), b.shape().end());
  a_shape.push_back(1);
  b_shape.insert(b_shape.end() - 2, 1);
  a.reshape(a_shape);
  b.reshape(b_shape);
  const xt::xarray<T> terms = each<T>(std::multiplies<T>(), a, b);
  return folded<T>(std::plus<T>(), 0, terms, {terms.dimension() - 2});
}

}  // namespace

TEST_CASE("Sum and Mean agree with xtensor") {
  check_property([] {
    const Tensor x = draw_tensor(draw_dtype(Kinds::numbers), draw_shape(0, 4, 5000), Values::finite);
    const DType dtype = x.dtype();
    const Reduction r = draw_reduction(x.shape());
    const Exact sums = folded<Real>(std::plus(), 0, exact(x), r.axes);
    const std::size_t terms = x.size() / sums.size();
    const Exact means = each<Real>(std::divides(), sums, static_cast<Real>(terms));
    if (is_real(dtype)) {
      const double scale = 4 * std::sqrt(static_cast<double>(terms));
      expect_close(run("Sum", {x}, r.attributes), as(dtype, sums).reshaped(r.shape), 8, scale);
      expect_close(run("Mean", {x}, r.attributes), as(dtype, means).reshaped(r.shape), 8, 16 / scale);
      return;
    }
    const Bits wrapped = folded<std::uint64_t>(std::plus(), 0, bits(x), r.axes);
    expect_close(run("Sum", {x}, r.attributes), as(dtype, wrapped).reshaped(r.shape));
    // The reference cannot hold a sum of 64-bit integers.
    if (size_of(dtype) < 8) expect_close(run("Mean", {x}, r.attributes), as(dtype, means).reshaped(r.shape));
  });
}

TEST_CASE("Max and Min agree with xtensor") {
  check_property([] {
    const Tensor x = draw_tensor(draw_dtype(Kinds::all), draw_shape(0, 4, 5000), Values::wild);
    const Reduction r = draw_reduction(x.shape());
    expect_close(run("Max", {x}, r.attributes),
                 as(x.dtype(), folded<Real>(greater_of, -infinity, exact(x), r.axes)).reshaped(r.shape));
    expect_close(run("Min", {x}, r.attributes),
                 as(x.dtype(), folded<Real>(lesser_of, infinity, exact(x), r.axes)).reshaped(r.shape));
  });
}

TEST_CASE("ArgMax and ArgMin find the first extreme") {
  check_property([] {
    const Shape shape = draw_shape(1, 3, 7000);
    const Tensor x = draw_tensor(draw_dtype(Kinds::all), shape, draw(0, 2) == 0 ? Values::few : Values::wild);
    const std::size_t axis = draw_axis(shape);
    const bool flat = draw(0, 4) == 0;
    const Exact rows = flat ? exact(x.reshaped({x.size()})) : with_last(exact(x), axis);
    const std::size_t length = rows.shape().back();
    const int sign = draw(0, 1) == 0 ? 1 : -1;

    std::vector<Real> places;
    for (std::size_t i = 0; i < rows.size(); i += length) {
      places.push_back(static_cast<Real>(ranked(rows.data() + i, length, sign)[0]));
    }
    expect_close(run(sign == 1 ? "ArgMax" : "ArgMin", {x},
                     flat ? Attributes{} : Attributes{attr("axis", draw_spelling(axis, shape))}),
                 tensor_of(DType::i64, Sizes(rows.shape().begin(), rows.shape().end() - 1), places));
  });
}

TEST_CASE("TopK is the start of a stable sort") {
  check_property([] {
    Shape shape = draw_part_of({2, 2});
    shape.push_back(draw(1, draw(0, 1) == 0 ? 60 : 2500));
    const Tensor x = draw_tensor(draw_dtype(Kinds::all), shape, draw(0, 2) == 0 ? Values::few : Values::wild);
    const Exact rows = exact(x);
    const std::size_t length = rows.shape().back();
    const std::int64_t k = draw(0, std::min<std::int64_t>(shape[shape.rank() - 1], draw(0, 2) == 0 ? 2500 : 12));

    std::vector<Real> values;
    std::vector<Real> places;
    for (std::size_t i = 0; i < rows.size(); i += length) {
      const Sizes order = ranked(rows.data() + i, length, 1);
      for (const std::size_t place : std::span(order).first(static_cast<std::size_t>(k))) {
        values.push_back(rows.data()[i + place]);
        places.push_back(static_cast<Real>(place));
      }
    }
    const std::vector<Tensor> best = TestDevice().run("TopK", {x}, {attr("k", k)});
    expect_close(best[0], tensor_of(x.dtype(), with_extent(shape, shape.rank() - 1, k), values));
    expect_close(best[1], tensor_of(DType::i64, with_extent(shape, shape.rank() - 1, k), places));
  });
}

TEST_CASE("Softmax agrees with xtensor") {
  check_property([] {
    const Shape shape = draw_shape(1, 2, 6000);
    const Tensor x = draw_tensor(draw_dtype(Kinds::reals), shape, Values::finite);
    const Exact powers = xt::exp(exact(x));
    Exact sums = folded<Real>(std::plus(), 0, powers, {shape.rank() - 1});
    sums.reshape(sizes_of(with_extent(shape, shape.rank() - 1, 1)));
    expect_close(run("Softmax", {x}), as(x.dtype(), each<Real>(std::divides(), powers, sums)), 8);
  });
}

TEST_CASE("MatMul agrees with xtensor") {
  check_property(
      [] {
        const DType dtype = draw_dtype(Kinds::numbers);
        const bool large = draw(0, 3) == 0;
        const auto draw_extent = [&] { return large ? draw(14, 24) : draw(1, 6); };
        const std::array extents{draw_extent(), draw_extent(), draw_extent()};
        const Shape batch = large ? draw_part_of({2}) : draw_part_of({2, 3});

        Inputs given;
        Inputs factors;
        Attributes attributes;
        for (std::size_t side = 0; side < 2; ++side) {
          const bool transposed = draw(0, 1) == 1;
          Shape shape = draw_part_of(batch);
          shape.push_back(extents[transposed ? side + 1 : side]);
          shape.push_back(extents[transposed ? side : side + 1]);
          given.push_back(draw_tensor(dtype, shape, Values::finite));
          factors.push_back(transposed ? as(dtype, with_last(exact(given.back()), shape.rank() - 2)) : given.back());
          attributes.push_back(attr(side == 0 ? "transpose_a" : "transpose_b", transposed));
        }
        expect_close(run("MatMul", given, attributes),
                     is_real(dtype) ? as(dtype, product(exact(factors[0]), exact(factors[1])))
                                    : as(dtype, product(bits(factors[0]), bits(factors[1]))),
                     4, 16 * std::sqrt(static_cast<double>(extents[1])));
      },
      60);
}
