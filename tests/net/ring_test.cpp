#include <memory>
#include <random>
#include <vector>

#include "support/catch.hpp"
#include "transport/ring.hpp"

using co::detail::Ring;
using co::detail::RingReader;
using co::detail::RingWriter;

TEST_CASE("A ring gives back its bytes, however they are written and read") {
  std::mt19937_64 dice(GENERATE(1, 2, 3));
  const std::size_t busy_rings = GENERATE(1, 3, 100);
  const auto any_size = [&] { return dice() % (std::size_t{1} << (dice() % 19)); };
  std::vector<std::uint64_t> words(Ring::bulk_capacity);
  for (std::uint64_t& word : words) word = dice() | 1U;  // so that a stale word would pass for a length
  const std::span<const std::byte> bytes = std::as_bytes(std::span(words));

  const auto ring = std::make_unique<Ring>();
  RingWriter writer(*ring);
  RingReader reader(*ring);
  std::vector<std::byte> got(bytes.size());
  for (std::size_t written = 0, read = 0; read < bytes.size();) {
    if (dice() % 4 == 0) {
      const auto first = bytes.subspan(written, std::min(any_size(), bytes.size() - written));
      const auto rest = bytes.subspan(written + first.size());
      written += writer.write(first, rest.first(std::min(any_size(), rest.size())), busy_rings);
    } else {
      REQUIRE(reader.has_bytes() == (read < written));
      const std::span<const std::byte> record = reader.peek();
      const std::size_t count = std::min(record.size(), 4 * any_size());
      if (count != 0) {
        std::memcpy(&got[read], record.data(), count);
        reader.consume(count);
      }
      read += count;
      reader.make_room();
      REQUIRE((read < written || writer.has_room()));
    }
  }
  CHECK(std::memcmp(got.data(), bytes.data(), got.size()) == 0);
}

TEST_CASE("Junk in a ring takes neither end outside it") {
  const auto ring = std::make_unique<Ring>();
  std::vector<std::byte> bytes(2 * Ring::bulk_capacity);
  const std::uint64_t junk = GENERATE(std::uint64_t{Ring::longest_short + 1}, std::uint64_t{Ring::in_bulk},
                                      Ring::in_bulk + Ring::longest_record + 1, ~std::uint64_t{0});

  RingReader reader(*ring);
  ring->words[0] = junk;
  CHECK(reader.peek().empty());
  CHECK(reader.broken());

  RingWriter writer(*ring);
  const std::size_t written = writer.write(bytes, {});
  CHECK(written <= Ring::bulk_capacity);
  ring->consumed = ring->bulk_consumed = std::max<std::uint64_t>(junk, 2 * Ring::bulk_capacity);
  CHECK(writer.write(bytes, {}) == 0);
}
