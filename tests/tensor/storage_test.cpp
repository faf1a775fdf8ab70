// How elements are stored: the 16-bit floats, buffers, and the allocator's accounts.

#include <coterie/memory/buffer.hpp>
#include <coterie/tensor/half.hpp>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <thread>
#include <vector>

#include "support/catch.hpp"

using co::detail::Allocator;
using co::detail::Buffer;

namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;
constexpr float infinity = std::numeric_limits<float>::infinity();

/// The value of a positive number by IEEE 754's definition. Infinity's bits give the next power of two.
double defined_value(unsigned bits, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const auto exponent = static_cast<int>(bits >> fraction_bits);
  const unsigned fraction = bits & ((1U << fraction_bits) - 1);
  if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
  return std::ldexp(fraction + (1U << fraction_bits), exponent - bias - fraction_bits);
}

template <class Half>
float widen(unsigned bits) {
  return std::bit_cast<Half>(static_cast<std::uint16_t>(bits));
}

/// Goes through every bit pattern, and through both sides of every point at which rounding changes.
template <class Half>
void check_every_value(int fraction_bits) {
  const unsigned infinite = 0x7fffU >> fraction_bits << fraction_bits;
  const auto narrows_to = [](float value, unsigned bits) {
    return Half(value).bits == bits && Half(-value).bits == (bits | 0x8000U);
  };

  std::vector<unsigned> wrong;
  for (unsigned bits = 0; bits < infinite; ++bits) {
    const auto value = static_cast<float>(defined_value(bits, fraction_bits));
    const auto tie = static_cast<float>((value + defined_value(bits + 1, fraction_bits)) / 2);
    const bool right = widen<Half>(bits) == value && widen<Half>(bits | 0x8000U) == -value &&
                       std::signbit(widen<Half>(bits | 0x8000U)) && narrows_to(value, bits) &&
                       narrows_to(std::nextafter(tie, 0.F), bits) && narrows_to(tie, bits + (bits % 2)) &&
                       narrows_to(std::nextafter(tie, infinity), bits + 1);
    if (!right) wrong.push_back(bits);
  }
  for (unsigned bits = infinite + 1; bits < 0x8000U; ++bits) {
    if (!std::isnan(widen<Half>(bits)) || !std::isnan(float{Half(widen<Half>(bits))})) wrong.push_back(bits);
  }
  CAPTURE(wrong);
  CHECK(wrong.empty());

  CHECK(widen<Half>(infinite) == infinity);
  CHECK(narrows_to(infinity, infinite));
  CHECK(narrows_to(std::numeric_limits<float>::max(), infinite));
  CHECK(narrows_to(std::numeric_limits<float>::denorm_min(), 0));
  CHECK(std::isnan(float{Half(std::bit_cast<float>(0x7f800001U))}));  // a NaN whose payload is all cut off
}

}  // namespace

TEST_CASE("Float16 is exact, and rounds to nearest even", "[half]") { check_every_value<co::Float16>(10); }
TEST_CASE("BFloat16 is exact, and rounds to nearest even", "[half]") { check_every_value<co::BFloat16>(7); }

TEST_CASE("a buffer is aligned, and counts until its last copy goes", "[buffer]") {
  const std::size_t size = GENERATE(as<std::size_t>{}, 0, 1, 255, 256, 131071, 131072, 131073, 3 * mebibyte);
  const auto allocator = std::make_shared<Allocator>();
  Buffer buffer(size, allocator);
  REQUIRE(buffer.size() == size);
  CHECK(reinterpret_cast<std::uintptr_t>(buffer.data()) % (size < 256 ? alignof(std::max_align_t) : 64) == 0);
  std::memset(buffer.data(), 1, size);
  CHECK(buffer.unique());

  Buffer copy = buffer;
  CHECK_FALSE(buffer.unique());
  buffer = {};
  CHECK(copy.unique());
  CHECK(allocator->bytes_in_use() == size);
  copy = {};
  CHECK(allocator->bytes_in_use() == 0);
}

TEST_CASE("an adopted buffer keeps its owner alive", "[buffer]") {
  auto owner = std::make_shared<double>(1);
  const std::weak_ptr<double> watch = owner;
  Buffer buffer = Buffer::adopt(owner.get(), sizeof(double), owner);
  CHECK(static_cast<void*>(buffer.data()) == owner.get());
  owner.reset();
  CHECK_FALSE(watch.expired());
  buffer = {};
  CHECK(watch.expired());
}

TEST_CASE("past its budget an allocator refuses, and serves the next call", "[buffer][budget]") {
  const auto allocator = std::make_shared<Allocator>(1000);
  const Buffer held(600, allocator);
  check_error(error_of([&] { return Buffer(401, allocator); }), co::Code::resource_exhausted, "401", "1000", "600");
  CHECK(Buffer(400, allocator).size() == 400);
  CHECK(allocator->bytes_in_use() == 600);
}

TEST_CASE("memory that the system lacks is an error, and is not counted", "[buffer][budget]") {
  const auto allocator = std::make_shared<Allocator>();
  check_error(error_of([&] { return Buffer(std::size_t{1} << 62U, allocator); }), co::Code::resource_exhausted);
  CHECK(allocator->bytes_in_use() == 0);
}

TEST_CASE("a large buffer is reused until it has lain idle for two trims", "[buffer]") {
  const auto allocator = std::make_shared<Allocator>();
  // A fresh mapping is all zeros, so a mark that is still there shows reuse.
  const auto reused = [&](std::size_t size) {
    const Buffer buffer(size, allocator);
    return std::exchange(*buffer.data(), std::byte{1}) == std::byte{1};
  };
  CHECK_FALSE(reused(mebibyte));
  CHECK(reused(mebibyte - 100));
  CHECK_FALSE(reused(2 * mebibyte));

  allocator->trim();
  CHECK(reused(mebibyte));
  allocator->trim();
  CHECK(reused(mebibyte));
  CHECK_FALSE(reused(2 * mebibyte));

  allocator->stop_pooling();
  CHECK_FALSE(reused(mebibyte));
  CHECK_FALSE(reused(mebibyte));
}

TEST_CASE("threads share an allocator and a buffer", "[buffer][threads]") {
  const auto allocator = std::make_shared<Allocator>(64 * mebibyte);
  const Buffer shared(10, allocator);
  const auto churn = [&] {
    for (std::size_t round = 0; round < 2000; ++round) {
      const std::vector<Buffer> held{shared, Buffer(1 + (round % 4 * 100'000), allocator)};
      *held[1].data() = std::byte{1};
      if (round % 100 == 0) allocator->trim();
    }
  };
  {
    const std::jthread first(churn);
    const std::jthread second(churn);
  }
  CHECK(shared.unique());
  CHECK(allocator->bytes_in_use() == 10);
}
