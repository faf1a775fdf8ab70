#include <coterie/xtensor.hpp>

#include "support/catch.hpp"

#include <cstdint>
#include <numeric>
#include <vector>

#if __has_include(<xtensor/views/xview.hpp>)
#include <xtensor/containers/xfixed.hpp>
#include <xtensor/misc/xmanipulation.hpp>
#include <xtensor/views/xview.hpp>
#else
#include <xtensor/xfixed.hpp>
#include <xtensor/xmanipulation.hpp>
#include <xtensor/xview.hpp>
#endif

namespace {

template <class T>
concept Viewable = requires { co::as_xtensor<float>(std::declval<T>()); };
static_assert(Viewable<co::Tensor&> && Viewable<const co::Tensor&>);
static_assert(!Viewable<co::Tensor> && !Viewable<const co::Tensor>, "the view would dangle");

co::Tensor two_by_three() { return co::Tensor::of<float>({2, 3}, {1, 2, 3, 4, 5, 6}); }

}  // namespace

TEST_CASE("expressions of any layout arrive logically equal", "[xtensor][shapes]") {
  const xt::xarray<float> a{{1, 2, 3}, {4, 5, 6}};
  CHECK(co::from_xtensor(a) == two_by_three());
  CHECK(co::from_xtensor(xt::transpose(a)) == co::Tensor::of<float>({3, 2}, {1, 4, 2, 5, 3, 6}));
  CHECK(co::from_xtensor(xt::view(a, xt::all(), xt::range(0, 3, 2))) == co::Tensor::of<float>({2, 2}, {1, 3, 4, 6}));
  CHECK(co::from_xtensor(xt::view(a, 1, xt::all())) == co::Tensor::of<float>({3}, {4, 5, 6}));
  CHECK(co::from_xtensor(a + a) == co::Tensor::of<float>({2, 3}, {2, 4, 6, 8, 10, 12}));
  CHECK(co::from_xtensor(a > 4.5F) == co::Tensor::of<bool>({2, 3}, {false, false, false, false, true, true}));

  xt::xarray<float, xt::layout_type::column_major> columns = a;
  CHECK(co::from_xtensor(columns) == two_by_three());
  CHECK(co::from_xtensor(xt::transpose(columns)) == co::Tensor::of<float>({3, 2}, {1, 4, 2, 5, 3, 6}));
  const co::Tensor from_columns = co::from_xtensor(std::move(columns));
  CHECK(from_columns == two_by_three());

  using Dynamic = xt::xarray<float, xt::layout_type::dynamic>;
  Dynamic dynamic(Dynamic::shape_type{2, 3}, xt::layout_type::column_major);
  std::iota(dynamic.data(), dynamic.data() + 6, 1.0F);
  const co::Tensor from_dynamic = co::from_xtensor(std::move(dynamic));
  CHECK(from_dynamic == co::Tensor::of<float>({2, 3}, {1, 3, 5, 2, 4, 6}));
}

TEST_CASE("an owning row-major rvalue is taken over", "[xtensor]") {
  xt::xarray<float> array{{1, 2, 3}, {4, 5, 6}};
  const float* memory = array.data();
  const co::Tensor copied = co::from_xtensor(array);
  CHECK(copied.values<float>().data() != memory);

  co::Tensor taken = co::from_xtensor(std::move(array));
  CHECK(taken == two_by_three());
  CHECK(taken.mutable_values<float>().data() == memory);

  xt::xtensor<std::int64_t, 1> ranked{7, 8};
  const std::int64_t* ranked_memory = ranked.data();
  const co::Tensor integers = co::from_xtensor(std::move(ranked));
  CHECK(integers.values<std::int64_t>().data() == ranked_memory);
}

TEST_CASE("an rvalue that does not own heap memory is copied", "[xtensor]") {
  std::vector<float> values{1, 2, 3, 4, 5, 6};
  const co::Tensor tensor = co::from_xtensor(xt::adapt(values, std::vector<std::size_t>{2, 3}));
  values[0] = -1;
  CHECK(tensor == two_by_three());
  CHECK(co::from_xtensor(xt::xtensor_fixed<float, xt::xshape<2, 3>>{{1, 2, 3}, {4, 5, 6}}) == two_by_three());
}

TEST_CASE("scalars and empty arrays cross both ways", "[xtensor][shapes]") {
  const co::Shape shape = GENERATE(co::Shape{}, co::Shape{0}, co::Shape{1, 0, 2}, co::Shape{1, 2, 1, 2, 1, 2});
  co::Tensor tensor = co::Tensor::empty(co::DType::f32, shape);
  const std::span<float> values = tensor.mutable_values<float>();
  std::iota(values.begin(), values.end(), 3.0F);

  CHECK(co::from_xtensor(co::as_xtensor<float>(tensor)) == tensor);
  CHECK(co::from_xtensor(xt::xarray<float>(co::as_xtensor<float>(tensor))) == tensor);
}

TEST_CASE("a view shares the tensor's bytes and checks its dtype", "[xtensor]") {
  const co::Tensor tensor = two_by_three();
  const auto view = co::as_xtensor<float>(tensor);
  CHECK(view.data() == tensor.values<float>().data());
  CHECK(view(1, 0) == 4);
  CHECK(co::from_xtensor(xt::sum(view, {0})) == co::Tensor::of<float>({3}, {5, 7, 9}));
  CHECK(co::from_xtensor(xt::sum(view)) == co::Tensor::scalar(21.0F));
  check_error(error_of([&] { co::as_xtensor<double>(tensor); }), co::Code::invalid_argument, "f32", "f64");
}
