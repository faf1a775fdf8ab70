// The exchange that opens every collective, with no I/O.

#include <algorithm>
#include <bit>
#include <deque>

#include "collective/spec_exchange.hpp"
#include "support/catch.hpp"

namespace {

using co::detail::SpecExchange;
using co::detail::Topology;

class Exchanges {
 public:
  struct Member final : SpecExchange::Sink {
    Member(Exchanges& all, std::uint32_t ranks, std::uint32_t rank) : group(all), topology(ranks, rank) {}

    void send_round(std::uint32_t target, std::span<const std::byte> entries,
                    std::span<const std::byte> tail) override {
      ++messages;
      strays += topology.is_neighbour(target) ? 0 : 1;
      co::detail::Round& round =
          group.in_flight_.emplace_back(co::detail::Round{0, {}, topology.rank, target, entries, tail});
      round.keep();
    }

    Exchanges& group;
    Topology topology;
    SpecExchange exchange{topology, *this};
    int messages = 0;
    int strays = 0;
  };

  explicit Exchanges(std::uint32_t ranks) {
    for (std::uint32_t rank = 0; rank < ranks; ++rank) members.emplace_back(*this, ranks, rank);
  }

  void start(std::uint32_t rank) {
    members[rank].exchange.start({}, rank == 1, std::as_bytes(std::span(&rank, 1)), nullptr, false);
  }

  /// Delivers what is in flight, newest first, and returns whether there was any.
  bool hop() {
    std::vector<co::detail::Round> rounds = std::exchange(in_flight_, {});
    std::ranges::reverse(rounds);
    for (const co::detail::Round& round : rounds) {
      SpecExchange& receiver = members[round.target].exchange;
      unexpected += receiver.needs(round.source) ? 0 : 1;
      receiver.on_round(round.entries);
    }
    return !rounds.empty();
  }

  std::deque<Member> members;
  int unexpected = 0;

 private:
  std::vector<co::detail::Round> in_flight_;
};

}  // namespace

TEST_CASE("the exchange reaches everyone in ceil(log2 N) hops and messages", "[plan]") {
  for (std::uint32_t ranks = 1; ranks <= 66; ++ranks) {
    INFO(ranks << " ranks");
    Exchanges group(ranks);
    for (std::uint32_t rank = 0; rank < ranks; ++rank) group.start(rank);
    const auto rounds = static_cast<int>(std::bit_width(ranks - 1));
    int hops = 0;
    while (group.hop()) ++hops;
    CHECK(hops <= rounds);
    CHECK(group.unexpected == 0);
    bool right = true;
    for (const Exchanges::Member& member : group.members) {
      const SpecExchange& exchange = member.exchange;
      right = right && member.messages == rounds && member.strays == 0 && exchange.complete() && exchange.alike() &&
              exchange.joiners() == (ranks > 1);
      for (std::uint32_t rank = 0; right && rank < ranks; ++rank)
        right = *reinterpret_cast<const std::uint32_t*>(exchange.data_of(rank).data()) == rank;
    }
    CHECK(right);
  }
}

TEST_CASE("flushing tells every rank exactly who is missing", "[plan]") {
  constexpr std::uint32_t ranks = 21;
  constexpr std::uint32_t late = 5;
  Exchanges group(ranks);
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    if (rank != late) group.start(rank);
  }
  while (group.hop()) {
    for (Exchanges::Member& member : group.members) member.exchange.flush();
  }
  for (const Exchanges::Member& member : group.members) {
    for (std::uint32_t rank = 0; rank < ranks; ++rank) REQUIRE(member.exchange.has(rank) == (rank != late));
  }
  group.start(late);
  while (group.hop()) continue;
  for (const Exchanges::Member& member : group.members) CHECK(member.exchange.complete());
}

TEST_CASE("an entry that is cut short, or out of turn, is refused", "[plan][limits]") {
  Exchanges group(3);
  const auto refuse = [&](co::detail::EntryHead head, std::size_t length) {
    const auto bytes = std::as_bytes(std::span(&head, 1)).first(length);
    check_error(error_of([&] { group.members[0].exchange.on_round(bytes); }), co::Code::data_loss, "entry");
  };
  refuse({.rank = 1}, 7);
  refuse({.rank = 1, .data_bytes = 1}, 8);
  refuse({.rank = 0}, 8);
  refuse({.rank = 3}, 8);
}
