// Wrapped memory, fmt and DLPack.

#include <coterie/format.hpp>

#include <array>
#include <numeric>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "support/catch.hpp"

TEST_CASE("a wrapped tensor shares the user's memory, and releases it once, after its last copy", "[wrap]") {
  const std::vector<float> mine{1, 2, 3, 4, 5, 6};
  int releases = 0;
  co::Tensor wrapped = co::Tensor::wrap<float>({2, 3}, mine, [&] { ++releases; });
  CHECK(wrapped.values<float>().data() == mine.data());
  CHECK(wrapped == co::Tensor::of<float>({2, 3}, mine));
  co::Tensor flat = wrapped.reshaped({6});
  wrapped = {};
  CHECK(releases == 0);

  // Even its only holder writes to a copy.
  flat.mutable_values<float>()[0] = 9;
  CHECK(mine[0] == 1);
  CHECK(flat == co::Tensor::of<float>({6}, {9, 2, 3, 4, 5, 6}));
  CHECK(releases == 1);
}

TEST_CASE("memory that cannot be wrapped is refused, and released", "[wrap]") {
  alignas(8) const std::array<std::byte, 9> bytes{std::byte{2}};
  int releases = 0;
  const auto refusal = [&](co::DType dtype, co::Shape shape, std::span<const std::byte> given) {
    return error_of([&] { co::Tensor::wrap(dtype, shape, given, [&] { ++releases; }); });
  };
  check_error(refusal(co::DType::f32, {3}, bytes), co::Code::invalid_argument, "[3]", "9 bytes");
  check_error(refusal(co::DType::f32, {2}, std::span(bytes).subspan(1)), co::Code::invalid_argument, "aligned");
  check_error(refusal(co::DType::boolean, {9}, bytes), co::Code::invalid_argument, "neither 0 nor 1");
  CHECK(releases == 3);

  CHECK(co::Tensor::wrap<int>({0, 2}, {}, [&] { ++releases; }).shape() == co::Shape{0, 2});
  CHECK(releases == 4);
  CHECK(co::Tensor::wrap(co::DType::u8, {9}, bytes, nullptr).size() == 9);
  CHECK_NOTHROW(co::Tensor::wrap(co::DType::u8, {9}, bytes, [] { throw std::runtime_error("no"); }));
}

TEST_CASE("tensors, shapes, names and errors format with fmt", "[format]") {
  CHECK(fmt::format("{}", co::Shape{2, 3}) == "[2,3]");
  CHECK(fmt::format("{:>6}|{:<4}|", co::Shape{7}, co::DType::u8) == "   [7]|u8  |");
  CHECK(fmt::format("{}", co::DeviceName("/task:1/job:ps/cpu:0")) == "/job:ps/task:1/device:CPU:0");
  const co::Error error(co::Code::not_found, "no {such} thing", "/job:a", "Find");
  CHECK(fmt::format("{} ({})", error, error.code()) == "Find on /job:a: no {such} thing (not_found)");
  CHECK(fmt::format("{}", std::vector{co::Shape{1}, co::Shape{}}) == "[[1], []]");

  CHECK(fmt::format("{}", co::Tensor::of<float>({2, 2}, {1, 2.5, 3, -4})) == "f32[2,2] [[1, 2.5], [3, -4]]");
  CHECK(fmt::format("{}", co::Tensor::scalar(true)) == "boolean[] true");
  CHECK(fmt::format("{}", co::Tensor::of<std::int8_t>({2}, {65, -1})) == "i8[2] [65, -1]");
  CHECK(fmt::format("{}", co::Tensor::scalar(co::Float16(0.5F))) == "f16[] 0.5");
  CHECK(fmt::format("{}", co::Tensor::zeros(co::DType::i32, {1'000'000'000, 0})) == "i32[1000000000,0] []");
  CHECK(fmt::format("{}", co::Tensor()) == "no tensor");
}

TEST_CASE("a large tensor formats briefly", "[format]") {
  std::vector<int> values(200);
  std::iota(values.begin(), values.end(), 0);
  CHECK(co::to_string(co::Tensor::of<int>({2, 100}, values)) ==
        "i32[2,100] [[0, 1, 2, ..., 97, 98, 99], [100, 101, 102, ..., 197, 198, 199]]");
  CHECK(co::to_string(co::Tensor::zeros(co::DType::u8, std::vector(20, 2))).size() < 2000);
}

#if __has_include(<dlpack/dlpack.h>)
#include <coterie/dlpack.hpp>

namespace {

/// Another library's tensor of `i32`, over the numbers 0 to 23.
struct Producer {
  Producer(std::vector<std::int64_t> extents, std::vector<std::int64_t> steps, std::uint64_t first = 0)
      : shape(std::move(extents)), strides(std::move(steps)) {
    std::iota(values.begin(), values.end(), 0);
    managed.dl_tensor = {values.data(),      {kDLCPU, 0},  static_cast<int>(shape.size()),
                         {kDLInt, 32, 1},    shape.data(), strides.empty() ? nullptr : strides.data(),
                         first * sizeof(int)};
    managed.manager_ctx = &deletions;
    managed.deleter = [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); };
  }

  std::array<int, 24> values{};
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  DLManagedTensor managed{};
  int deletions = 0;
};

}  // namespace

TEST_CASE("every dtype crosses DLPack both ways without a copy", "[dlpack]") {
  const std::array<int, 13> codes{6, 0, 0, 0, 0, 1, 1, 1, 1, 2, 4, 2, 2};
  for (std::size_t number = 0; number < codes.size(); ++number) {
    const co::Tensor tensor = co::Tensor::zeros(static_cast<co::DType>(number), {2, 3, 4});
    DLManagedTensor* managed = co::to_dlpack(tensor);
    const DLTensor& seen = managed->dl_tensor;
    CHECK(seen.data == tensor.bytes().data());
    CHECK(seen.device.device_type == kDLCPU);
    CHECK(seen.dtype.code == codes[number]);
    CHECK(seen.dtype.bits == 8 * co::size_of(tensor.dtype()));
    CHECK(std::vector(seen.shape, seen.shape + seen.ndim) == std::vector<std::int64_t>{2, 3, 4});
    CHECK(std::vector(seen.strides, seen.strides + seen.ndim) == std::vector<std::int64_t>{12, 4, 1});
    const co::Tensor back = co::from_dlpack(managed);
    CHECK(back == tensor);
    CHECK(back.bytes().data() == tensor.bytes().data());
  }
  for (const co::Tensor& tensor : {co::Tensor::scalar(2.5), co::Tensor::zeros(co::DType::f32, {1, 0, 2})}) {
    CHECK(co::from_dlpack(co::to_dlpack(tensor)) == tensor);
  }
}

TEST_CASE("a tensor on loan from another process is exported as a copy, which the consumer may write to", "[dlpack]") {
  std::array<int, 2> lenders{1, 2};
  const auto pages = std::make_shared<co::detail::Pages>();
  pages->data = reinterpret_cast<std::byte*>(lenders.data());
  pages->length = sizeof lenders;
  co::detail::Buffer loan = co::detail::Buffer::on_loan(pages, std::make_shared<co::detail::Allocator>());
  DLManagedTensor* managed = co::to_dlpack(co::detail::TensorAccess::wrap(co::DType::i32, {2}, std::move(loan)));
  *static_cast<int*>(managed->dl_tensor.data) = 7;
  CHECK(co::from_dlpack(managed) == co::Tensor::of<int>({2}, {7, 2}));
  CHECK(lenders[0] == 1);
}

TEST_CASE("an exported tensor keeps its elements until the consumer deletes it", "[dlpack]") {
  const std::array mine{1, 2};
  bool released = false;
  DLManagedTensor* managed = co::to_dlpack(co::Tensor::wrap<int>({2}, mine, [&] { released = true; }));
  CHECK_FALSE(released);
  managed->deleter(managed);
  CHECK(released);
  check_error(error_of([] { (void)co::to_dlpack({}); }), co::Code::invalid_argument, "holds nothing");
}

TEST_CASE("a row-major DLPack tensor is borrowed, never written to, and deleted once", "[dlpack]") {
  Producer producer({2, 1, 3}, GENERATE(std::vector<std::int64_t>{}, std::vector<std::int64_t>{3, 99, 1}), 4);
  co::Tensor tensor = co::from_dlpack(&producer.managed);
  CHECK(tensor == co::Tensor::of<int>({2, 1, 3}, {4, 5, 6, 7, 8, 9}));
  CHECK(tensor.values<int>().data() == &producer.values[4]);
  CHECK(producer.deletions == 0);
  tensor.mutable_values<int>()[0] = -1;
  CHECK(producer.values[4] == 4);
  CHECK(producer.deletions == 1);
}

TEST_CASE("strided and misaligned DLPack tensors arrive logically equal", "[dlpack][shapes]") {
  const auto imported = [](std::vector<std::int64_t> strides, std::uint64_t first) {
    Producer producer({2, 3}, std::move(strides), first);
    co::Tensor tensor = co::from_dlpack(&producer.managed);
    CHECK(producer.deletions == 1);
    return tensor;
  };
  CHECK(imported({1, 2}, 0) == co::Tensor::of<int>({2, 3}, {0, 2, 4, 1, 3, 5}));
  CHECK(imported({10, 1}, 1) == co::Tensor::of<int>({2, 3}, {1, 2, 3, 11, 12, 13}));
  CHECK(imported({-3, -1}, 5) == co::Tensor::of<int>({2, 3}, {5, 4, 3, 2, 1, 0}));
  CHECK(imported({0, 2}, 0) == co::Tensor::of<int>({2, 3}, {0, 2, 4, 0, 2, 4}));

  Producer odd({1}, {});
  odd.managed.dl_tensor.byte_offset = 1;
  const auto bytes = std::as_bytes(std::span(odd.values)).subspan(1, 4);
  CHECK(co::from_dlpack(&odd.managed) == co::Tensor::from_bytes(co::DType::i32, {1}, bytes));

  Producer truths({3}, GENERATE(std::vector<std::int64_t>{}, std::vector<std::int64_t>{4}), 2);
  truths.managed.dl_tensor.dtype = {6, 8, 1};
  const bool strided = !truths.strides.empty();
  CHECK(co::from_dlpack(&truths.managed) == co::Tensor::of<bool>({3}, {true, strided, strided}));
}

TEST_CASE("a DLPack tensor that cannot be taken is refused, and deleted", "[dlpack]") {
  const auto check_refusal = [](void (*spoil)(DLTensor&), const char* why) {
    Producer producer({2, 3}, {});
    spoil(producer.managed.dl_tensor);
    check_error(error_of([&] { co::from_dlpack(&producer.managed); }), co::Code::invalid_argument, why);
    CHECK(producer.deletions == 1);
  };
  check_refusal([](DLTensor& t) { t.device.device_type = kDLCUDA; }, "host's memory");
  check_refusal([](DLTensor& t) { t.dtype = {kDLComplex, 64, 1}; }, "code 5");
  check_refusal([](DLTensor& t) { t.dtype.lanes = 4; }, "4 lanes");
  check_refusal([](DLTensor& t) { t.ndim = -1; }, "rank");
  check_refusal([](DLTensor& t) { t.shape = nullptr; }, "no shape");
  check_refusal([](DLTensor& t) { t.shape[0] = -2; }, "-2");
  check_refusal([](DLTensor& t) { t.data = nullptr; }, "no data");
  check_error(error_of([] { co::from_dlpack(static_cast<DLManagedTensor*>(nullptr)); }), co::Code::invalid_argument,
              "null");
}

#ifdef DLPACK_FLAG_BITMASK_READ_ONLY
TEST_CASE("DLPack 1 says whether the consumer may write, and checks the version", "[dlpack]") {
  const co::Tensor kept = co::Tensor::of<int>({2}, {1, 2});
  DLManagedTensorVersioned* shared = co::to_dlpack_versioned(kept);
  CHECK(shared->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  const co::Tensor back = co::from_dlpack(shared);
  CHECK(back.bytes().data() == kept.bytes().data());

  DLManagedTensorVersioned* sole = co::to_dlpack_versioned(co::Tensor::scalar(1));
  CHECK(sole->flags == 0);
  CHECK(sole->version.major == 1);
  sole->version.major = 2;
  check_error(error_of([&] { co::from_dlpack(sole); }), co::Code::invalid_argument, "major version 2");
}
#endif
#endif
