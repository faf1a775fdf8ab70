// The plans of large collectives, run for every rank with no I/O.

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <stdexcept>
#include <vector>

#include "collective/plan_run.hpp"
#include "support/catch.hpp"

namespace {

using co::detail::Allocator;
using co::detail::Buffer;
using co::detail::CollectiveSpec;
using co::detail::Counts;
using co::detail::KindTraits;
using co::detail::Layout;
using co::detail::Partials;
using co::detail::Plan;
using co::detail::PlanRun;
using co::detail::Site;
using co::detail::Topology;
using Kind = CollectiveSpec::Kind;
using Words = std::vector<std::uint64_t>;

/// Far cheaper than an assertion of Catch2's, of which there would be millions.
void demand(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

std::uint64_t input_element(std::uint32_t rank, std::size_t at) { return (std::uint64_t{rank + 1} << 32U) + at; }

/// A reduction in which the order of the terms shows for `f64`, as in a real one.
std::uint64_t fold_in(bool ordered, std::uint64_t so_far, std::uint64_t term) {
  return (so_far * (ordered ? 1'000'003 : 1)) + term;
}

template <bool Ordered>
void combine_words(co::Reduce /*reduce*/, co::DType /*dtype*/, std::span<const std::byte* const> inputs, std::byte* out,
                   std::size_t count, Partials /*partials*/) {
  for (std::size_t i = 0; i < count; ++i) {
    std::uint64_t so_far = 0;
    for (const std::byte* input : inputs)
      so_far = fold_in(Ordered, so_far, reinterpret_cast<const std::uint64_t*>(input)[i]);
    reinterpret_cast<std::uint64_t*>(out)[i] = so_far;
  }
}

struct Problem {
  Kind kind = Kind::all_reduce;
  std::uint32_t ranks = 1;
  std::size_t rows = 0;
  std::size_t width = 1;
  std::size_t segment = 1;
  /// By rank. Empty for a host each.
  std::vector<std::uint32_t> hosts{};
  bool tree = false;

  std::size_t total() const { return rows * width; }
  std::uint32_t host_of(std::uint32_t rank) const { return hosts.empty() ? rank : hosts[rank]; }
  CollectiveSpec spec() const {
    CollectiveSpec made{
        .kind = kind, .gives = CollectiveSpec::Gives::tensor, .dtype = co::DType::f64, .shape = {rows, width}};
    if (traits_of(made).from_root || traits_of(made).to_root) made.root = static_cast<std::int32_t>(rows % ranks);
    return made;
  }
  Topology topology(std::uint32_t rank) const {
    std::vector<Site> sites;
    sites.reserve(ranks);
    for (std::uint32_t other = 0; other < ranks; ++other) sites.push_back({host_of(other)});
    return {ranks, rank, sites, tree};
  }
  /// Where the rows that are dealt to `rank` begin, in elements.
  std::size_t dealt_from(std::uint32_t rank) const {
    return ((rank * (rows / ranks)) + std::min<std::size_t>(rank, rows % ranks)) * width;
  }

  Words answer(std::uint32_t rank) const {
    const CollectiveSpec whole = spec();
    const KindTraits& traits = traits_of(whole);
    if (!writes_result(whole, rank)) return {};
    const std::size_t begin = traits.deals ? dealt_from(rank) : 0;
    const std::size_t count = (traits.deals ? dealt_from(rank + 1) : total()) - begin;
    Words words(traits.joins ? count * ranks : count);
    for (std::uint32_t from = 0; from < ranks; ++from) {
      std::uint64_t* out = words.data() + (traits.joins ? from * count : 0);
      for (std::size_t i = 0; i < count && gives_tensor(whole, from); ++i)
        out[i] = fold_in(!tree, out[i], input_element(from, begin + i));
    }
    return words;
  }
};

/// Runs every rank's plan, one event at a time.
class Interpreter {
 public:
  enum class Order : std::uint8_t { oldest_first, newest_first, random };

  struct Rank final : PlanRun::Sink {
    Rank(Interpreter& owner, std::uint32_t rank)
        : all(owner),
          topology(owner.problem_.topology(rank)),
          run(topology, allocator, owner.problem_.tree ? combine_words<false> : combine_words<true>, *this) {}

    void send_piece(std::uint32_t target, std::uint32_t tag, co::Tensor tensor) override {
      demand(target < topology.ranks && target != topology.rank, "a send is to another rank");
      demand(tensor.size() <= all.problem_.segment, "a piece is of one segment at most");
      sent += tensor.size();
      partners.insert(target);
      all.ranks[target].partners.insert(topology.rank);
      if (all.problem_.host_of(target) != all.problem_.host_of(topology.rank))
        all.into_host[all.problem_.host_of(target)] += tensor.size();
      all.events_.emplace_back([this, target, tag, tensor = std::move(tensor)] {
        // A socket reads the elements as late as this. A loan lasts until the receiver has used them.
        co::Tensor arrived =
            all.lends_ || !tensor ? tensor : co::Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes());
        PlanRun& receiver = all.ranks[target].run;
        demand(receiver.on_piece(topology.rank, tag, std::move(arrived)), "every piece has one place in the plan");
        all.most_held = std::max(all.most_held, receiver.held_bytes() - receiver.memory.input.size());
        all.work_later(target);
      });
    }
    std::shared_ptr<void> guard_send(std::uint32_t move, Buffer buffer) override {
      return {nullptr, [this, move, buffer = std::move(buffer)](void* /*nothing*/) {
                all.ended_sends_.emplace_back(topology.rank, move);
              }};
    }
    void expect(std::uint32_t /*rank*/) override {}

    Interpreter& all;
    const Topology topology;
    const std::shared_ptr<Allocator> allocator{};
    PlanRun run;
    std::size_t sent = 0;
    std::set<std::uint32_t> partners;
  };

  Interpreter(Problem problem, bool in_place, bool lends) : problem_(std::move(problem)), lends_(lends) {
    const CollectiveSpec spec = problem_.spec();
    const Counts none;
    for (std::uint32_t rank = 0; rank < problem_.ranks; ++rank) ranks.emplace_back(*this, rank);
    for (Rank& own : ranks) {
      const Layout layout(spec, none, own.topology);
      const std::uint32_t rank = own.topology.rank;
      PlanRun::Memory& memory = own.run.memory;
      memory.dtype = spec.dtype;
      memory.input = Buffer(8 * problem_.total());
      std::ranges::generate(words_of(memory.input),
                            [rank, at = std::size_t{0}]() mutable { return input_element(rank, at++); });
      const bool same =
          in_place && !layout.kind.deals && !layout.kind.joins && !(lends && Plan::swaps(layout, problem_.segment));
      if (writes_result(spec, rank)) memory.output = same ? memory.input : Buffer(8 * layout.result_shape().elements());
      own.run.begin(std::make_shared<Plan>(layout, same, problem_.segment), co::Reduce::sum);
      events_.emplace_back([this, rank] {
        ranks[rank].run.admit();
        demand(ranks[rank].run.take_early_pieces() == Plan::none, "every early piece has a place in the plan");
        work_later(rank);
      });
    }
  }

  void run(Order order) {
    while (!events_.empty() || !ended_sends_.empty()) {
      for (const auto& [rank, move] : std::exchange(ended_sends_, {})) {
        events_.emplace_back([this, rank, move] {
          ranks[rank].run.on_send_ended(move);
          work_later(rank);
        });
      }
      if (order == Order::newest_first) std::swap(events_.front(), events_.back());
      if (order == Order::random) std::swap(events_.front(), events_[random_() % events_.size()]);
      const std::function<void()> event = std::move(events_.front());
      events_.pop_front();
      event();
    }
    for (const Rank& own : ranks) {
      demand(own.run.done(), "every move ends: there is no deadlock, and no receive lacks a send");
      demand(std::ranges::equal(words_of(own.run.memory.output), problem_.answer(own.topology.rank)),
             "the output is the answer");
    }
  }

  std::size_t most_sent() const { return std::ranges::max_element(ranks, {}, &Rank::sent)->sent; }

  /// The elements that have entered each host, and the most bytes of pieces that a rank has held.
  std::map<std::uint32_t, std::size_t> into_host;
  std::size_t most_held = 0;

 private:
  static std::span<std::uint64_t> words_of(const Buffer& buffer) {
    return {reinterpret_cast<std::uint64_t*>(buffer.data()), buffer.size() / 8};
  }

  void work_later(std::uint32_t rank) {
    if (!ranks[rank].run.has_work()) return;
    events_.emplace_back([this, rank] {
      ranks[rank].run.work(1);
      work_later(rank);
    });
  }

  const Problem problem_;
  const bool lends_;
  std::vector<std::pair<std::uint32_t, std::uint32_t>> ended_sends_;
  std::minstd_rand random_{1};

 public:
  std::deque<Rank> ranks;

 private:
  std::deque<std::function<void()>> events_;
};

void check_plans(const Problem& problem, std::initializer_list<Interpreter::Order> orders) {
  INFO("kind " << static_cast<int>(problem.kind) << " on " << problem.ranks << " ranks, of " << problem.rows << " by "
               << problem.width << " in segments of " << problem.segment << (problem.tree ? ", by tree" : ""));
  for (const Interpreter::Order order : orders) {
    CHECK_NOTHROW(Interpreter(problem, true, order != Interpreter::Order::newest_first).run(order));
  }
  CHECK_NOTHROW(Interpreter(problem, false, false).run(Interpreter::Order::random));
}

constexpr std::array planned_kinds{Kind::all_reduce, Kind::broadcast, Kind::all_gather, Kind::reduce_scatter,
                                   Kind::all_to_all, Kind::reduce,    Kind::gather,     Kind::scatter};

std::vector<std::uint32_t> hosts_of(std::uint32_t ranks, std::uint32_t hosts, bool scattered) {
  std::vector<std::uint32_t> list;
  list.reserve(ranks);
  for (std::uint32_t rank = 0; rank < ranks; ++rank) list.push_back(scattered ? rank % hosts : rank * hosts / ranks);
  return list;
}

}  // namespace

TEST_CASE("plans for 1 to 40 ranks pair up and give the answer", "[plan]") {
  for (const Kind kind : planned_kinds) {
    for (std::uint32_t ranks = 1; ranks <= 40; ranks += ranks < 19 ? 1 : 7) {
      // Some shares have a second segment, and the others do not.
      const std::size_t rows = kind == Kind::all_gather ? 2 : ranks + 1 + (ranks / 8);
      check_plans({kind, ranks, rows, 2, 3}, {Interpreter::Order::random});
    }
  }
}

TEST_CASE("plans of many segments, or of fewer rows than ranks, run in any order and on any hosts", "[plan]") {
  using enum Interpreter::Order;
  for (const Kind kind : planned_kinds) {
    for (std::uint32_t ranks = 1; ranks <= 7; ++ranks) {
      for (const std::uint32_t hosts : {1U, 2U, 3U}) {
        const bool tree = hosts == 3 && ranks % 2 == 1;
        const std::vector<std::uint32_t> places = hosts_of(ranks, hosts, ranks % 3 == 2);
        const std::size_t many = kind == Kind::all_gather ? 13 : (13 * ranks) + (ranks / 2);
        check_plans({kind, ranks, many, 3, 2, places, tree}, {oldest_first, newest_first, random});
        for (std::size_t rows = 0; rows <= ranks; ++rows)
          check_plans({kind, ranks, rows, 1, 8, places, tree}, {random});
      }
    }
  }
}

TEST_CASE("a direct plan sends no more than it must", "[plan]") {
  for (const std::uint32_t ranks : {2U, 3U, 16U}) {
    const std::size_t total = std::size_t{ranks} * (ranks - 1) * 4;
    const std::map<Kind, std::size_t> least{{Kind::all_reduce, 2 * total / ranks * (ranks - 1)},
                                            {Kind::broadcast, total},
                                            {Kind::all_gather, total * (ranks - 1)},
                                            {Kind::reduce_scatter, total / ranks * (ranks - 1)},
                                            {Kind::all_to_all, total / ranks * (ranks - 1)},
                                            {Kind::reduce, total}};
    for (const auto& [kind, elements] : least) {
      Interpreter plans({kind, ranks, total, 1, 5}, false, false);
      plans.run(Interpreter::Order::random);
      CHECK(plans.most_sent() == elements);
    }
  }
}

TEST_CASE("a routed plan needs few links, and enters each host once on the way up and once down", "[plan]") {
  const auto [ranks, hosts] = GENERATE(std::pair(8U, 4U), std::pair(48U, 6U), std::pair(17U, 1U));
  const bool tree = GENERATE(false, true);
  for (const Kind kind : {Kind::all_reduce, Kind::broadcast, Kind::all_gather, Kind::reduce_scatter}) {
    INFO("kind " << static_cast<int>(kind) << " on " << ranks << " ranks" << (tree ? ", by tree" : ""));
    const Problem problem{kind, ranks, kind == Kind::all_gather ? 3U : 301U, 1, 3, hosts_of(ranks, hosts, false), tree};
    Interpreter plans(problem, false, false);
    plans.run(Interpreter::Order::random);
    for (const Interpreter::Rank& rank : plans.ranks) CHECK(rank.partners.size() <= 5);
    const std::size_t whole = problem.total() * (kind == Kind::all_gather ? ranks : 1);
    const bool by_tree = tree && kind == Kind::all_reduce;
    const std::size_t passes = traits_of(problem.spec()).reduces ? 2 : 1;
    for (const auto& [host, elements] : plans.into_host) CHECK(elements <= (by_tree ? 3 : passes) * whole);
    if (kind == Kind::all_reduce && !tree) CHECK(plans.most_sent() == 2 * whole);
  }
}

TEST_CASE("a rank in a chain holds only a few segments, however far ahead the others are", "[plan]") {
  Interpreter plans({Kind::all_reduce, 4, 1000, 1, 2, {0, 0, 1, 1}}, false, false);
  plans.run(Interpreter::Order::oldest_first);
  CHECK(plans.most_held <= 16 * 2 * sizeof(std::uint64_t));
}
