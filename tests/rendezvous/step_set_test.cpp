#include <malloc.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include "rendezvous/step_set.hpp"
#include "support/catch.hpp"

TEST_CASE("a set of steps agrees with a bitmap as its blocks split and merge", "[step_set]") {
  constexpr std::size_t size = 20'000;
  std::mt19937 random(GENERATE(1U, 2U, 3U));
  const co::StepId base = GENERATE(co::StepId{0}, std::numeric_limits<co::StepId>::max() - (size - 1));
  co::detail::StepSet steps;
  std::vector<bool> model(size);
  const auto insert = [&](std::size_t first, std::size_t last) {
    steps.insert(base + first, base + last);
    for (std::size_t i = first; i <= last; ++i) model[i] = true;
  };
  const auto compare = [&] {
    std::size_t wrong = 0;
    std::size_t runs = 0;
    for (std::size_t i = 0; i < size; ++i) {
      if (steps.contains(base + i) != model[i]) ++wrong;
      if (model[i] && (i == 0 || !model[i - 1])) ++runs;
    }
    REQUIRE(wrong == 0);
    REQUIRE(steps.runs() == runs);
  };

  compare();
  for (int round = 0; round < 20; ++round) {
    for (int i = 0; i < 1500; ++i) {
      const std::size_t step = random() % size;
      insert(step, step);
    }
    compare();
    if (round % 4 != 3) continue;
    const std::size_t first = random() % size;
    insert(first, std::min<std::size_t>(first + (random() % 4000), size - 1));  // spans several blocks
    compare();
  }
  insert(0, size - 1);
  compare();
}

#ifdef __GLIBC__
// A sanitizer has its own allocator, which `mallinfo2` does not see.
TEST_CASE("a set of steps takes about 16 bytes for each run", "[step_set]") {
  const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  constexpr std::size_t count = 200'000;
  std::mt19937_64 random(1);
  co::detail::StepSet steps;
  std::size_t allowed = 20 * count;
  const auto insert = [&](co::StepId step) { steps.insert(step, step); };
  std::function<void(std::size_t)> end_step;
  SECTION("hashes") {
    end_step = [&](std::size_t /*i*/) { insert(random()); };
  }
  SECTION("every other id") {
    end_step = [&](std::size_t i) { insert(2 * i); };
  }
  SECTION("consecutive ids") {
    end_step = insert;
    allowed = 1024;
  }
  const std::size_t before = heap_bytes();
  for (std::size_t i = 0; i < count; ++i) end_step(i);
  const std::size_t after = heap_bytes();
  CHECK(after <= before + allowed);
}
#endif
