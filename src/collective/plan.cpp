#include "collective/plan.hpp"

#include <algorithm>

namespace coterie::detail {
namespace {

using Move = Plan::Move;

std::size_t count_rows(const Shape& shape) noexcept {
  return shape.rank() == 0 ? 1 : static_cast<std::size_t>(*shape.begin());
}

class Planner {
 public:
  Planner(Plan& plan, const CollectiveSpec& spec, std::uint32_t ranks, std::uint32_t rank, std::size_t segment)
      : plan_(plan),
        spec_(spec),
        root_(static_cast<std::uint32_t>(spec.root)),
        ranks_(ranks),
        rank_(rank),
        segment_(segment),
        total_(spec.shape.elements()),
        gates_(std::size_t{ranks} * window, Plan::none) {}

  void all_reduce() {
    for (std::uint32_t s = 0; s < stripes(share_of(total_, ranks_, 0)); ++s) {
      for_others([&](std::uint32_t peer) { send_input(peer, s, cut(share_of(total_, ranks_, peer), s)); });
      const Share own = cut(share_of(total_, ranks_, rank_), s);
      const std::uint32_t folded = add({Move::Kind::fold, Plan::none, 2 * s, own.begin, own.begin, own.count});
      for_others([&](std::uint32_t peer) {
        add({Move::Kind::send_output, peer, (2 * s) + 1, 0, own.begin, own.count, folded});
        // Gate later sends on the peer's result, which shows that it has consumed the segment. A send's end does not.
        const Share theirs = cut(share_of(total_, ranks_, peer), s);
        gate(peer, s) = add({Move::Kind::store, peer, (2 * s) + 1, 0, theirs.begin, theirs.count});
      });
    }
  }

  /// As `all_reduce`, but the results go only to the root. The output of any other rank is just its own share.
  void reduce() {
    const Share mine = share_of(total_, ranks_, rank_);
    for (std::uint32_t s = 0; s < stripes(share_of(total_, ranks_, 0)); ++s) {
      for_others([&](std::uint32_t peer) { send_input(peer, s, cut(share_of(total_, ranks_, peer), s)); });
      const Share own = cut(mine, s);
      const std::size_t output = rank_ == root_ ? own.begin : own.begin - mine.begin;
      const std::uint32_t folded = add({Move::Kind::fold, Plan::none, 2 * s, own.begin, output, own.count});
      if (rank_ != root_) {
        add({Move::Kind::send_output, root_, (2 * s) + 1, 0, output, own.count, folded});
        continue;
      }
      for_others([&](std::uint32_t peer) {
        const Share theirs = cut(share_of(total_, ranks_, peer), s);
        add({Move::Kind::store, peer, (2 * s) + 1, 0, theirs.begin, theirs.count});
      });
    }
  }

  /// The root sends one share to each other rank, and those send their shares to each other.
  void broadcast() {
    const auto share = [&](std::uint32_t owner) {
      return share_of(total_, ranks_ - 1, owner - (owner > root_ ? 1 : 0));
    };
    for (std::uint32_t s = 0; ranks_ > 1 && s < stripes(share_of(total_, ranks_ - 1, 0)); ++s) {
      if (rank_ == root_) {
        for_others([&](std::uint32_t peer) { send_input(peer, s, cut(share(peer), s)); });
        continue;
      }
      const Share own = cut(share(rank_), s);
      const std::uint32_t stored = add({Move::Kind::store, root_, 2 * s, 0, own.begin, own.count});
      for_others([&](std::uint32_t peer) {
        if (peer == root_) return;
        add({Move::Kind::send_output, peer, (2 * s) + 1, 0, own.begin, own.count, stored});
        const Share theirs = cut(share(peer), s);
        add({Move::Kind::store, peer, (2 * s) + 1, 0, theirs.begin, theirs.count});
      });
    }
  }

  /// For the kinds that deal or join: each rank that gives a tensor sends one range of it to each rank that gets a
  /// result, which folds or joins what it gets.
  void exchange_shares() {
    const KindTraits& kind = traits_of(spec_);
    const auto share = [&](std::uint32_t owner) {
      return kind.deals ? rows_for(spec_.shape, ranks_, owner) : Share{0, total_};
    };
    const Share mine = share(rank_);
    const bool gives = gives_tensor(spec_, rank_);
    for (std::uint32_t s = 0; s < stripes(share(0)); ++s) {
      for_others([&](std::uint32_t peer) {
        if (gives && gets_result(spec_, peer)) send_input(peer, s, cut(share(peer), s));
      });
      if (!gets_result(spec_, rank_)) continue;
      const Share own = cut(mine, s);
      const auto output = [&](std::uint32_t from) {
        return (kind.joins ? from * mine.count : 0) + (own.begin - mine.begin);
      };
      if (kind.reduces) {
        add({Move::Kind::fold, Plan::none, 2 * s, own.begin, output(rank_), own.count});
        continue;
      }
      if (gives) add({Move::Kind::copy, Plan::none, 0, own.begin, output(rank_), own.count});
      for_others([&](std::uint32_t peer) {
        if (gives_tensor(spec_, peer)) add({Move::Kind::store, peer, 2 * s, 0, output(peer), own.count});
      });
    }
  }

  void exchange_lists(std::span<const Plan::Transfer> sent, std::span<const Plan::Transfer> received) {
    const auto in_segments = [&](Plan::Transfer transfer, auto f) {
      segment_ = transfer.segment;
      const Share whole{0, transfer.count};
      for (std::uint32_t s = 0; s < stripes(whole); ++s) f(s, cut(whole, s));
    };
    for_others([&](std::uint32_t peer) {
      in_segments(sent[peer], [&](std::uint32_t s, Share run) { send_input(peer, s, run); });
      in_segments(received[peer],
                  [&](std::uint32_t s, Share run) { add({Move::Kind::store, peer, 2 * s, 0, run.begin, run.count}); });
    });
  }

 private:
  /// Segments on their way to one peer: enough to fill a fast network, and few enough to stay in cache.
  static constexpr std::uint32_t window = 8;

  std::uint32_t stripes(Share longest) const {
    return static_cast<std::uint32_t>((longest.count + segment_ - 1) / segment_);
  }

  Share cut(Share share, std::uint32_t stripe) const {
    const std::size_t skipped = std::min(share.count, stripe * segment_);
    return {share.begin + skipped, std::min(segment_, share.count - skipped)};
  }

  /// Calls `f` for every other rank. Each rank starts with its successor, so that they do not all send to one at once.
  template <class F>
  void for_others(F f) const {
    for (std::uint32_t distance = 1; distance < ranks_; ++distance) f((rank_ + distance) % ranks_);
  }

  std::uint32_t& gate(std::uint32_t peer, std::uint32_t stripe) { return gates_[(peer * window) + (stripe % window)]; }

  void send_input(std::uint32_t peer, std::uint32_t stripe, Share run) {
    gate(peer, stripe) = add({Move::Kind::send_input, peer, 2 * stripe, run.begin, 0, run.count, gate(peer, stripe)});
  }

  std::uint32_t add(Move move) {
    if (move.count == 0) return Plan::none;
    plan_.moves.push_back(move);
    return static_cast<std::uint32_t>(plan_.moves.size() - 1);
  }

  Plan& plan_;
  const CollectiveSpec& spec_;
  const std::uint32_t root_;
  const std::uint32_t ranks_;
  const std::uint32_t rank_;
  std::size_t segment_;
  const std::size_t total_;
  std::vector<std::uint32_t> gates_;
};

}  // namespace

bool travels_with_spec(const CollectiveSpec& spec, std::uint32_t ranks) noexcept {
  // At most one chunk of a link, so that a later `CollectiveAbort` cannot overtake the tensor.
  constexpr std::size_t most_bytes = std::size_t{256} << 10U;
  return ranks == 1 || spec.shape.elements() * size_of(spec.dtype) <= most_bytes / (ranks - 1);
}

Share rows_for(const Shape& shape, std::uint32_t ranks, std::uint32_t rank) noexcept {
  const std::size_t rows = count_rows(shape);
  const std::size_t width = rows == 0 ? 0 : shape.elements() / rows;
  const Share share = share_of(rows, ranks, rank);
  return {share.begin * width, share.count * width};
}

Shape result_shape(const CollectiveSpec& spec, std::uint32_t ranks, std::uint32_t rank) {
  const KindTraits& kind = traits_of(spec);
  if (!gets_result(spec, rank)) return {kind.reduces ? share_of(spec.shape.elements(), ranks, rank).count : 0};
  if (!kind.deals && !kind.joins) return spec.shape;
  std::size_t rows = count_rows(spec.shape);
  if (kind.deals) rows = share_of(rows, ranks, rank).count;
  if (kind.joins && __builtin_mul_overflow(rows, std::size_t{ranks}, &rows)) {
    rows = ~std::size_t{0};  // which a shape refuses
  }
  Shape shape{rows};
  for (std::size_t axis = 1; axis < spec.shape.rank(); ++axis) shape.push_back(spec.shape[axis]);
  return shape;
}

Plan::Plan(const CollectiveSpec& spec, std::uint32_t ranks, std::uint32_t rank, std::size_t segment) {
  Planner planner(*this, spec, ranks, rank, segment);
  if (spec.kind == CollectiveSpec::Kind::all_reduce) {
    planner.all_reduce();
  } else if (spec.kind == CollectiveSpec::Kind::broadcast) {
    planner.broadcast();
  } else if (spec.kind == CollectiveSpec::Kind::reduce) {
    planner.reduce();
  } else {
    planner.exchange_shares();
  }
  index_moves();
}

Plan::Plan(std::span<const Transfer> sent, std::span<const Transfer> received, std::uint32_t rank) {
  const CollectiveSpec unused;
  Planner(*this, unused, static_cast<std::uint32_t>(sent.size()), rank, 1).exchange_lists(sent, received);
  index_moves();
}

void Plan::index_moves() {
  for (auto place = static_cast<std::uint32_t>(moves.size()); place-- != 0;) {
    Move& move = moves[place];
    if (move.after != none) move.next_follower = std::exchange(moves[move.after].first_follower, place);
    if (move.kind == Move::Kind::store || move.kind == Move::Kind::fold)
      receives.push_back({{move.tag, move.peer}, place});
  }
  std::ranges::sort(receives);
}

std::optional<std::uint32_t> Plan::find(std::uint32_t from, std::uint32_t tag) const noexcept {
  // A fold is the only entry with its tag, and its peer, `none`, sorts after any `from`.
  const auto found =
      std::ranges::lower_bound(receives, std::pair(tag, from), {}, [](const auto& entry) { return entry.first; });
  if (found == receives.end() || found->first.first != tag) return std::nullopt;
  if (found->first.second != from && found->first.second != none) return std::nullopt;
  return found->second;
}

}  // namespace coterie::detail
