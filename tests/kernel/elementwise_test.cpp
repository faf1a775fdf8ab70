// The ops that make, move or map elements, against xtensor.

#include "kernel/reference.hpp"

using namespace reference;

TEST_CASE("Ops of one real input agree with xtensor") {
  struct Case {
    const char* op;
    Exact (*reference)(const Exact&);
    double roundings;
  };
  const std::vector<Case> cases{
      {"Neg", [](const Exact& x) -> Exact { return -x; }, 0},
      {"Abs", [](const Exact& x) -> Exact { return xt::fabs(x); }, 0},
      {"Square", [](const Exact& x) -> Exact { return each<Real>(std::multiplies(), x, x); }, 1},
      {"Sqrt", [](const Exact& x) -> Exact { return xt::sqrt(x); }, 1},
      {"Exp", [](const Exact& x) -> Exact { return xt::exp(x); }, 2},
      {"Log", [](const Exact& x) -> Exact { return xt::log(x); }, 4},
      {"Tanh", [](const Exact& x) -> Exact { return xt::tanh(x); }, 4},
      {"Sigmoid", [](const Exact& x) -> Exact { return 1.0L / (1.0L + xt::exp(-x)); }, 4},
      {"Relu", [](const Exact& x) -> Exact { return each<Real>(greater_of, x, 0.0L); }, 0},
  };
  for (const Case& c : cases) {
    INFO(c.op);
    check_property([&] {
      const Tensor x = draw_tensor(draw_dtype(Kinds::reals), draw_shape(0, 2, 1200), Values::wild);
      expect_close(run(c.op, {x}), as(x.dtype(), c.reference(exact(x))), c.roundings);
    });
  }
}

TEST_CASE("Ops of one integer input agree with xtensor") {
  check_property([] {
    const Tensor x = draw_tensor(draw_dtype(Kinds::integers), draw_shape(0, 2, 1200), Values::wild);
    expect_close(run("Neg", {x}), as(x.dtype(), each<std::uint64_t>(std::minus(), Bits(0U), bits(x))));
    expect_close(run("Square", {x}), as(x.dtype(), each<std::uint64_t>(std::multiplies(), bits(x), bits(x))));
    expect_close(run("Abs", {x}), as(x.dtype(), Exact(xt::fabs(exact(x)))));
    expect_close(run("Relu", {x}), as(x.dtype(), each<Real>(greater_of, exact(x), 0.0L)));
  });
}

TEST_CASE("Arithmetic broadcasts as xtensor does") {
  check_property([] {
    const DType dtype = draw_dtype(Kinds::numbers);
    const Shape whole = draw_shape(0, 5, 600);
    const Tensor a = draw_tensor(dtype, draw_part_of(whole), Values::wild);
    const Tensor b = draw_tensor(dtype, draw_part_of(whole), Values::wild);
    const auto check = [&](const char* op, auto f) {
      expect_close(run(op, {a, b}),
                   is_real(dtype) ? as(dtype, each<Real>(f, exact(a), exact(b)))
                                  : as(dtype, each<std::uint64_t>(f, bits(a), bits(b))),
                   1);
    };
    check("Add", std::plus());
    check("Sub", std::minus());
    check("Mul", std::multiplies());
  });
}

TEST_CASE("Div and Pow agree with xtensor") {
  check_property([] {
    const DType dtype = draw_dtype(Kinds::numbers);
    const Shape whole = draw_shape(0, 3, 600);
    const Tensor a = draw_tensor(dtype, draw_part_of(whole), Values::wild);
    const Tensor b = draw_tensor(dtype, draw_part_of(whole), draw(0, 1) == 0 ? Values::wild : Values::few);
    if (is_real(dtype)) {
      expect_close(run("Div", {a, b}), as(dtype, each<Real>(std::divides(), exact(a), exact(b))), 1);
      expect_close(run("Pow", {a, b}), as(dtype, Exact(xt::pow(exact(a), exact(b)))), 1);
      return;
    }
    const Exact divisor = each<Real>([](Real x, Real other) { return x == 0 ? other : x; }, exact(b), 7.0L);
    const auto divide = [](Real x, Real y) { return (x - std::fmod(x, y)) / y; };
    expect_close(run("Div", {a, as(dtype, divisor)}), as(dtype, each<Real>(divide, exact(a), divisor)));

    const Bits exponent = each<std::uint64_t>(std::modulus(), bits(b), Bits(11U));
    const auto raise = [](std::uint64_t base, std::uint64_t times) {
      std::uint64_t power = 1;
      while (times-- > 0) power *= base;
      return power;
    };
    expect_close(run("Pow", {a, as(dtype, exponent)}), as(dtype, each<std::uint64_t>(raise, bits(a), exponent)));
  });
}

TEST_CASE("Comparisons and Select broadcast as xtensor does") {
  check_property([] {
    const DType dtype = draw_dtype(Kinds::all);
    const Shape whole = draw_shape(0, 4, 600);
    const Values values = draw(0, 1) == 0 ? Values::wild : Values::few;
    const Tensor a = draw_tensor(dtype, draw_part_of(whole), values);
    const Tensor b = draw_tensor(dtype, draw_part_of(whole), values);
    const Exact x = exact(a);
    const Exact y = exact(b);
    expect_close(run("Maximum", {a, b}), as(dtype, each<Real>(greater_of, x, y)));
    expect_close(run("Minimum", {a, b}), as(dtype, each<Real>(lesser_of, x, y)));
    expect_close(run("Equal", {a, b}), as(DType::boolean, each<Real>(std::equal_to(), x, y)));
    expect_close(run("Less", {a, b}), as(DType::boolean, each<Real>(std::less(), x, y)));
    expect_close(run("Greater", {a, b}), as(DType::boolean, each<Real>(std::greater(), x, y)));

    const Tensor condition = draw_tensor(DType::boolean, draw_part_of(whole), values);
    expect_close(run("Select", {condition, a, b}), as(dtype, Exact(xt::where(exact(condition) > 0.0L, x, y))));
  });
}

TEST_CASE("Cast wraps integers, saturates reals and rounds") {
  const auto property = [] {
    const Tensor x = draw_tensor(draw_dtype(Kinds::all), draw_shape(0, 2), Values::wild);
    const DType to = draw_dtype(Kinds::all);
    Exact expected = exact(x);
    if (to == DType::boolean) {
      expected = each<Real>(std::not_equal_to(), expected, 0.0L);
    } else if (is_real(x.dtype()) && !is_real(to)) {
      const int digits = (8 * static_cast<int>(size_of(to))) - (to <= DType::i64 ? 1 : 0);
      const Real least = to <= DType::i64 ? -std::ldexp(1.0L, digits) : 0;
      const auto saturate = [&](Real value, Real most) {
        return std::isnan(value) ? 0 : std::clamp(std::trunc(value), least, most);
      };
      expected = each<Real>(saturate, expected, std::ldexp(1.0L, digits) - 1);
    }
    // The reference rounds twice on its way to 16 bits.
    expect_close(run("Cast", {x}, {attr("dtype", to)}), as(to, expected), size_of(to) == 2 ? 1 : 0);
  };
  check_property(property, 600);
}

TEST_CASE("Identity, Reshape and Transpose agree with xtensor") {
  check_property([] {
    const bool tiled = draw(0, 2) == 0;
    const Shape shape = tiled ? Shape{draw(1, 2), draw(16, 70), draw(1, 2), draw(16, 70)} : draw_shape(1, 5);
    const Tensor x = draw_tensor(draw_dtype(Kinds::all), shape, Values::finite);
    expect_close(run("Identity", {x}), x);

    Exact rows = exact(x);
    rows.reshape({static_cast<std::size_t>(shape[0]), x.size() / static_cast<std::size_t>(shape[0])});
    expect_close(run("Reshape", {x}, {attr("shape", {shape[0], -1})}), as(x.dtype(), rows));

    Sizes perm(shape.rank());
    std::iota(perm.rbegin(), perm.rend(), 0);
    if (!tiled) expect_close(run("Transpose", {x}), as(x.dtype(), permuted(exact(x), perm)));
    for (std::size_t& axis : perm) std::swap(axis, perm[draw_axis(shape)]);
    Integers spelt;
    for (const std::size_t axis : perm) spelt.push_back(draw_spelling(axis, shape));
    expect_close(run("Transpose", {x}, {attr("perm", spelt)}), as(x.dtype(), permuted(exact(x), perm)));
  });
}

TEST_CASE("Slice, Concat and Gather agree with xtensor") {
  check_property([] {
    const Shape shape = draw_shape(1, 4);
    const Tensor x = draw_tensor(draw_dtype(Kinds::all), shape, Values::finite);
    const Exact whole = exact(x);

    Integers begin;
    Integers size;
    xt::xstrided_slice_vector ranges;
    for (const std::int64_t extent : shape) {
      begin.push_back(draw(0, 1) * draw(0, extent - 1));
      size.push_back(draw(0, 1) == 0 ? -1 : draw(1, extent - begin.back()));
      ranges.emplace_back(xt::range(begin.back(), size.back() == -1 ? extent : begin.back() + size.back()));
    }
    expect_close(run("Slice", {x}, {attr("begin", begin), attr("size", size)}),
                 as(x.dtype(), Exact(xt::strided_view(whole, ranges))));

    const std::size_t axis = draw_axis(shape);
    const auto join = [axis](const Exact& a, const Exact& b) -> Exact {
      return xt::concatenate(xt::xtuple(a, b), axis);
    };
    Inputs parts{x};
    Exact joined = whole;
    for (std::int64_t more = draw(0, 3); more > 0; --more) {
      parts.push_back(draw_tensor(x.dtype(), with_extent(shape, axis, draw(0, 3)), Values::finite));
      if (parts.back().size() != 0) joined = join(joined, exact(parts.back()));
    }
    expect_close(run("Concat", parts, {attr("axis", draw_spelling(axis, shape))}), as(x.dtype(), joined));

    const Shape index_shape = draw_part_of({2, 3});
    std::vector<Real> indices;
    Exact gathered;
    while (indices.size() < index_shape.elements()) {
      const std::int64_t index = draw(0, shape[axis] - 1);
      xt::xstrided_slice_vector one(shape.rank(), xt::all());
      one[axis] = xt::range(index, index + 1);
      const Exact slice = xt::strided_view(whole, one);
      gathered = indices.empty() ? slice : join(gathered, slice);
      indices.push_back(static_cast<Real>(index));
    }
    Integers extents(shape.begin(), shape.end());
    extents.insert(extents.erase(extents.begin() + static_cast<int>(axis)), index_shape.begin(), index_shape.end());
    expect_close(run("Gather", {x, tensor_of(draw_dtype(Kinds::integers), index_shape, indices)},
                     {attr("axis", draw_spelling(axis, shape))}),
                 as(x.dtype(), gathered).reshaped(extents));
  });
}

TEST_CASE("Fill, Range and OneHot agree with xtensor") {
  check_property([] {
    const DType dtype = draw_dtype(Kinds::numbers);
    const Shape shape = draw_shape(0, 3);
    const std::int64_t value = draw(0, 127);
    expect_close(run("Fill", {}, {attr("shape", shape), attr("value", value), attr("dtype", dtype)}),
                 as(dtype, Exact(xt::broadcast(static_cast<Real>(value), sizes_of(shape)))));

    const std::int64_t start = draw(-700, 700);
    const std::int64_t delta = draw(1, 9) * (draw(0, 1) == 0 ? 1 : -1);
    const std::int64_t limit = start + (draw(1, 1400) * (delta > 0 ? 1 : -1));
    const Exact terms = xt::arange<Real>(static_cast<Real>(start), static_cast<Real>(limit), static_cast<Real>(delta));
    expect_close(run("Range", {}, {attr("start", start), attr("limit", limit), attr("delta", delta)}),
                 as(DType::i64, terms));
    const auto quarter = [](const char* name, std::int64_t n) { return attr(name, static_cast<double>(n) / 4); };
    expect_close(run("Range", {}, {quarter("start", start), quarter("limit", limit), quarter("delta", delta)}),
                 as(DType::f32, each<Real>(std::divides(), terms, 4.0L)));

    const std::int64_t depth = draw(1, 6);
    const Tensor noise = draw_tensor(DType::u64, shape, Values::wild);
    const Tensor indices =
        as(draw_dtype(Kinds::integers),
           each<std::uint64_t>(std::modulus(), bits(noise), Bits(static_cast<std::uint64_t>(depth))));
    Shape column = shape;
    column.push_back(1);
    const Exact places = xt::arange<Real>(0, static_cast<Real>(depth), 1);
    expect_close(run("OneHot", {indices}, {attr("depth", depth), attr("dtype", dtype)}),
                 as(dtype, each<Real>(std::equal_to(), exact(indices.reshaped(column)), places)));
  });
}
