// The plans of collectives, for 1 to 64 ranks, with no I/O.

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "collective/plan.hpp"
#include "support/catch.hpp"

namespace {

using co::detail::CollectiveSpec;
using co::detail::Plan;
using co::detail::SpecExchange;
using Move = Plan::Move;
using Elements = std::vector<std::uint64_t>;

constexpr std::uint32_t most_ranks = 64;

/// Far cheaper than an assertion of Catch2's, of which there would be millions.
void demand(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

std::uint64_t input_element(std::uint32_t rank, std::size_t at) { return (std::uint64_t{rank + 1} << 32U) + at; }

/// A reduction in which the order of the terms shows.
std::uint64_t fold_in(std::uint64_t so_far, std::uint64_t term) { return (so_far * 1'000'003) + term; }

struct Problem {
  CollectiveSpec::Kind kind;
  std::uint32_t ranks;
  std::size_t rows;
  std::size_t width;
  std::size_t segment;

  std::size_t total() const { return rows * width; }
  bool from_root() const { return kind == CollectiveSpec::Kind::broadcast || kind == CollectiveSpec::Kind::scatter; }
  bool to_root() const { return kind == CollectiveSpec::Kind::reduce || kind == CollectiveSpec::Kind::gather; }
  bool gathers() const { return kind == CollectiveSpec::Kind::all_gather || kind == CollectiveSpec::Kind::gather; }
  bool deals() const {
    return kind == CollectiveSpec::Kind::reduce_scatter || kind == CollectiveSpec::Kind::all_to_all ||
           kind == CollectiveSpec::Kind::scatter;
  }
  std::uint32_t root() const { return from_root() || to_root() ? rows % ranks : 0; }
  CollectiveSpec spec() const {
    return {.kind = kind, .has_tensor = true, .root = static_cast<std::int32_t>(root()), .shape = {rows, width}};
  }
  /// Where the rows that are dealt to `rank` begin, in elements.
  std::size_t dealt_from(std::uint32_t rank) const {
    return ((rank * (rows / ranks)) + std::min<std::size_t>(rank, rows % ranks)) * width;
  }

  Elements answer(std::uint32_t rank) const {
    const bool joins = gathers() || kind == CollectiveSpec::Kind::all_to_all;
    std::size_t begin = deals() ? dealt_from(rank) : 0;
    std::size_t count = (deals() ? dealt_from(rank + 1) : total()) - begin;
    if (to_root() && rank != root()) {
      if (joins) return {};
      // A rank keeps the share that it has reduced for the root.
      begin = (rank * (total() / ranks)) + std::min<std::size_t>(rank, total() % ranks);
      count = (total() / ranks) + (rank < total() % ranks ? 1 : 0);
    }
    Elements elements(joins ? count * ranks : count);
    for (std::uint32_t from = 0; from < ranks; ++from) {
      if (from_root() && from != root()) continue;
      std::uint64_t* out = elements.data() + (joins ? from * count : 0);
      for (std::size_t i = 0; i < count; ++i) out[i] = fold_in(out[i], input_element(from, begin + i));
    }
    return elements;
  }

  /// What the best algorithm has to send from one rank, where elements cannot be split.
  std::size_t most_sent(std::uint32_t rank) const {
    const std::size_t others = ranks - 1;
    if (others == 0) return 0;
    if (kind == CollectiveSpec::Kind::all_reduce) return 2 * others * ((total() + others) / ranks);
    if (kind == CollectiveSpec::Kind::broadcast)
      return std::max(total(), (others - 1) * ((total() + others - 1) / others));
    if (kind == CollectiveSpec::Kind::all_gather) return others * total();
    if (to_root()) return total();
    return total() - (dealt_from(rank + 1) - dealt_from(rank));
  }
};

/// Runs every rank's plan. A send reads its elements only when it ends, as a link that copies nothing may.
class Interpreter {
 public:
  enum class Order : std::uint8_t { oldest_first, newest_first, random };

  explicit Interpreter(const Problem& problem) : problem_(problem) {
    const bool same_everywhere = !problem.deals() && !problem.to_root();
    for (std::uint32_t rank = 0; rank < problem.ranks; ++rank) {
      Elements answer = same_everywhere && rank != 0 ? ranks_[0].answer : problem.answer(rank);
      ranks_.push_back({Plan(problem.spec(), problem.ranks, rank, problem.segment), std::move(answer)});
      demand(result_shape(problem.spec(), problem.ranks, rank).elements() == ranks_[rank].answer.size(),
             "the result's shape fits the answer");
    }
  }

  void run(Order order, bool in_place) {
    ready_.clear();
    for (std::uint32_t rank = 0; rank < problem_.ranks; ++rank) begin(rank, in_place);
    for (std::size_t next = 0; next < ready_.size(); ++next) {
      if (order == Order::newest_first) std::swap(ready_[next], ready_.back());
      if (order == Order::random) std::swap(ready_[next], ready_[next + (random_() % (ready_.size() - next))]);
      perform(ready_[next]);
    }
    for (std::uint32_t rank = 0; rank < problem_.ranks; ++rank) {
      const Rank& ended = ranks_[rank];
      demand(ended.done == ended.plan.moves.size(),
             "every move ends: there is no deadlock, and no receive lacks a send");
      demand(std::equal(ended.answer.begin(), ended.answer.end(), ended.output), "the output is the answer");
      demand(ended.sent <= problem_.most_sent(rank), "no rank sends more than it must");
    }
  }

 private:
  struct Progress {
    /// The pieces, and the earlier move, that it still lacks.
    std::uint32_t lacks = 0;
    /// Where in the inbox its pieces go: for a fold, by rank.
    std::size_t pieces = 0;
  };
  struct Rank {
    Plan plan;
    Elements answer;
    Elements input{}, separate{}, inbox{};
    std::uint64_t* output = nullptr;
    std::vector<Progress> progress{};
    std::size_t done = 0, sent = 0;
  };
  struct Place {
    std::uint32_t rank, move;
  };

  void begin(std::uint32_t rank, bool in_place) {
    Rank& own = ranks_[rank];
    own.input.resize(problem_.total());
    std::iota(own.input.data(), own.input.data() + problem_.total(), input_element(rank, 0));
    // The root's result is its input.
    in_place = in_place || (problem_.kind == CollectiveSpec::Kind::broadcast && rank == problem_.root());
    in_place = in_place && (!problem_.to_root() || rank == problem_.root());
    own.separate.assign(in_place ? 0 : own.answer.size(), 0);
    own.output = in_place ? own.input.data() : own.separate.data();
    own.done = own.sent = 0;
    own.progress.resize(own.plan.moves.size());
    std::size_t room = 0;
    std::uint32_t place = 0;
    for (const Move& move : own.plan.moves) {
      const bool folds = move.kind == Move::Kind::fold;
      const std::uint32_t stores = move.kind == Move::Kind::store ? 1 : 0;
      const bool reads_input = !stores && move.kind != Move::Kind::send_output;
      demand(move.count != 0 && move.count <= problem_.segment, "a move is of one segment at most");
      demand(!reads_input || move.input + move.count <= problem_.total(), "a move stays within the input");
      demand(move.kind == Move::Kind::send_input || move.output + move.count <= own.answer.size(),
             "a move stays within the output");
      const std::uint32_t lacks = (folds ? problem_.ranks - 1 : stores) + (move.after != Plan::none ? 1 : 0);
      own.progress[place] = {lacks, room};
      room += (folds ? problem_.ranks : stores) * move.count;
      if (lacks == 0) ready_.push_back({rank, place});
      ++place;
    }
    own.inbox.assign(room, 0);
  }

  void supply(Place place) {
    if (--ranks_[place.rank].progress[place.move].lacks == 0) ready_.push_back(place);
  }

  void deliver(std::uint32_t from, const Move& send, const std::uint64_t* elements) {
    demand(send.peer < problem_.ranks && send.peer != from, "a send is to another rank");
    Rank& to = ranks_[send.peer];
    const std::optional<std::uint32_t> place = to.plan.find(from, send.tag);
    demand(place.has_value(), "every send has a receive");
    const Move& receive = to.plan.moves[*place];
    const bool folds = receive.kind == Move::Kind::fold;
    demand(folds || (receive.kind == Move::Kind::store && receive.peer == from), "the receive is from the sender");
    demand(receive.count == send.count && receive.tag == send.tag, "the two are of one length and tag");
    std::uint64_t* slot = &to.inbox[to.progress[*place].pieces + (folds ? from * send.count : 0)];
    demand(*slot == 0, "no receive has two sends");
    for (std::size_t i = 0; i < send.count; ++i) slot[i] = elements[i];
    ranks_[from].sent += send.count;
    supply({send.peer, *place});
  }

  void perform(Place place) {
    Rank& own = ranks_[place.rank];
    const Move* moves = own.plan.moves.data();
    const Move& move = moves[place.move];
    const std::uint64_t* in = own.input.data() + move.input;
    const std::uint64_t* pieces = own.inbox.data() + own.progress[place.move].pieces;
    std::uint64_t* out = own.output + move.output;
    if (move.kind == Move::Kind::send_input || move.kind == Move::Kind::send_output) {
      deliver(place.rank, move, move.kind == Move::Kind::send_input ? in : out);
    } else if (move.kind == Move::Kind::fold) {
      for (std::size_t i = 0; i < move.count; ++i) {
        std::uint64_t so_far = 0;
        for (std::uint32_t from = 0; from < problem_.ranks; ++from) {
          so_far = fold_in(so_far, from == place.rank ? in[i] : pieces[(from * move.count) + i]);
        }
        out[i] = so_far;
      }
    } else {
      for (std::size_t i = 0; i < move.count; ++i) out[i] = move.kind == Move::Kind::store ? pieces[i] : in[i];
    }
    ++own.done;
    for (std::uint32_t next = move.first_follower; next != Plan::none; next = moves[next].next_follower) {
      demand(moves[next].after == place.move, "a move's followers are those that wait for it");
      supply({place.rank, next});
    }
  }

  Problem problem_;
  std::vector<Rank> ranks_;
  std::vector<Place> ready_;
  std::minstd_rand random_{1};
};

void check_plans(const Problem& problem, std::initializer_list<Interpreter::Order> orders) {
  INFO("kind " << static_cast<int>(problem.kind) << " on " << problem.ranks << " ranks, of " << problem.rows << " by "
               << problem.width << " in segments of " << problem.segment);
  const bool may_be_in_place = problem.kind == CollectiveSpec::Kind::all_reduce ||
                               problem.kind == CollectiveSpec::Kind::broadcast ||
                               problem.kind == CollectiveSpec::Kind::reduce;
  Interpreter interpreter(problem);
  for (const Interpreter::Order order : orders) CHECK_NOTHROW(interpreter.run(order, may_be_in_place));
  if (may_be_in_place && orders.size() > 1) CHECK_NOTHROW(interpreter.run(Interpreter::Order::random, false));
}

constexpr std::array planned_kinds{CollectiveSpec::Kind::all_reduce, CollectiveSpec::Kind::broadcast,
                                   CollectiveSpec::Kind::all_gather, CollectiveSpec::Kind::reduce_scatter,
                                   CollectiveSpec::Kind::all_to_all, CollectiveSpec::Kind::reduce,
                                   CollectiveSpec::Kind::gather,     CollectiveSpec::Kind::scatter};

/// Plays the opening in lockstep, and gives the number of rounds.
int play_opening(std::uint32_t ranks) {
  // For each rank, a bit for each entry that it has.
  std::vector<std::uint64_t> known(ranks);
  for (std::uint32_t rank = 0; rank < ranks; ++rank) known[rank] = std::uint64_t{1} << rank;
  int rounds = 0;
  for (std::uint32_t first = 1; first < ranks; first *= 2, ++rounds) {
    const std::vector<std::uint64_t> before = known;
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      const SpecExchange own{ranks, rank};
      const SpecExchange target{ranks, own.target(first)};
      demand(own.is_neighbour(target.rank) && target.is_neighbour(rank), "only neighbours exchange anything");
      for (std::uint32_t move = first; move < ranks && move < 2 * first; ++move) {
        const std::uint64_t entry = std::uint64_t{1} << own.origin(move);
        demand(own.target(move) == target.rank, "a round is one message from each rank");
        demand((before[rank] & entry) != 0, "a rank passes on only what it had before the round");
        demand((known[target.rank] & entry) == 0, "no entry comes twice");
        demand(target.source(own.origin(move)) == rank, "a rank knows who brings each entry");
        known[target.rank] |= entry;
      }
    }
  }
  for (const std::uint64_t entries : known)
    demand(std::cmp_equal(std::popcount(entries), ranks), "all have every entry");
  return rounds;
}

}  // namespace

TEST_CASE("the opening reaches everyone in ceil(log2 N) rounds", "[plan]") {
  int least_rounds = 0;
  for (std::uint32_t ranks = 1; ranks <= most_ranks; ++ranks) {
    INFO(ranks << " ranks");
    if ((1U << least_rounds) < ranks) ++least_rounds;
    CHECK(play_opening(ranks) == least_rounds);
    int neighbours = 0;
    for (std::uint32_t other = 1; other < ranks; ++other)
      neighbours += SpecExchange{ranks, 0}.is_neighbour(other) ? 1 : 0;
    CHECK(neighbours <= 2 * least_rounds);
  }
}

TEST_CASE("the opening carries a tensor of up to 256 KiB / (ranks - 1)", "[plan]") {
  for (std::uint32_t ranks = 2; ranks <= most_ranks; ++ranks) {
    const std::size_t floats = std::size_t{256} * 1024 / (ranks - 1) / 4;
    CHECK(travels_with_spec(CollectiveSpec{.kind = CollectiveSpec::Kind::all_reduce, .shape = {floats}}, ranks));
    CHECK_FALSE(
        travels_with_spec(CollectiveSpec{.kind = CollectiveSpec::Kind::all_reduce, .shape = {floats + 1}}, ranks));
  }
}

TEST_CASE("plans for 1 to 64 ranks pair up, give the answer and send no more than they must", "[plan]") {
  for (const CollectiveSpec::Kind kind : planned_kinds) {
    for (std::uint32_t ranks = 1; ranks <= most_ranks; ++ranks) {
      // Some shares have a second segment, and the others do not.
      const std::size_t rows = kind == CollectiveSpec::Kind::all_gather ? 1 : ranks + 1 + (ranks / 8);
      check_plans({kind, ranks, rows, 2, 3}, {Interpreter::Order::random});
    }
  }
}

TEST_CASE("plans of many segments, or of fewer rows than ranks, run in any order", "[plan]") {
  using enum Interpreter::Order;
  for (const CollectiveSpec::Kind kind : planned_kinds) {
    for (std::uint32_t ranks = 1; ranks <= 7; ++ranks) {
      const std::size_t many = kind == CollectiveSpec::Kind::all_gather ? 13 : (13 * ranks) + (ranks / 2);
      check_plans({kind, ranks, many, 3, 2}, {oldest_first, newest_first, random, random});
      for (std::size_t rows = 0; rows <= ranks; ++rows) {
        check_plans({kind, ranks, rows, 1, 4}, {oldest_first, newest_first, random});
      }
      check_plans({kind, ranks, 2, 21, 2}, {oldest_first, newest_first, random});
    }
  }
}
