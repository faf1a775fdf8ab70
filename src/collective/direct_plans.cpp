// The plans in which each piece goes straight to the rank that needs it. No byte travels twice, and a rank that folds
// has all the terms, so the bits do not depend on sizes or timing.

#include <numeric>

#include "collective/plan.hpp"

namespace coterie::detail {
namespace {

class DirectPlanner {
 public:
  DirectPlanner(Plan& plan, const Layout& layout, Segments segments)
      : plan_(plan),
        layout_(layout),
        segments_(segments),
        root_(static_cast<std::uint32_t>(layout.spec.root)),
        ranks_(layout.topology.ranks),
        rank_(layout.topology.rank),
        total_(layout.spec.shape.elements()),
        everyone_(ranks_),
        gates_(std::size_t{ranks_} * window, Plan::none) {
    std::iota(everyone_.begin(), everyone_.end(), 0U);
  }

  void swap(bool in_place) {
    send_input(1 - rank_, 0, {0, total_});
    plan_.add({.kind = Kind::fold, .count = total_, .after = in_place ? gate(1 - rank_, 0) : Plan::none}, everyone_, 0);
  }

  /// Each rank owns a share, gets it from every other, folds it, and hands the result to all, or else to the root.
  void reduce(bool to_all) {
    const auto run_of = [&](std::uint32_t owner, std::uint32_t s) {
      return segments_.cut(share_of(total_, ranks_, owner), s);
    };
    for (std::uint32_t s = 0; s < segments_.in(share_of(total_, ranks_, 0).count); ++s) {
      for_others([&](std::uint32_t peer) { send_input(peer, s, run_of(peer, s)); });
      const Share own = run_of(rank_, s);
      if (!to_all && rank_ != root_) {
        plan_.add({.kind = Kind::pass,
                   .peer = root_,
                   .tag = (2 * s) + 1,
                   .input = own.begin,
                   .count = own.count,
                   .passed = own.count},
                  everyone_, 2 * s);
        continue;
      }
      const std::uint32_t folded =
          plan_.add({Kind::fold, Plan::none, 0, own.begin, own.begin, own.count}, everyone_, 2 * s);
      for_others([&](std::uint32_t peer) {
        if (to_all) plan_.add({Kind::send_output, peer, (2 * s) + 1, 0, own.begin, own.count, folded});
        // Gate later sends on the peer's result, which shows that it has consumed the segment. A send's end does not.
        gate(peer, s) = plan_.add_store(peer, (2 * s) + 1, run_of(peer, s));
      });
    }
  }

  /// The root sends one share to each other rank, and those send their shares to each other.
  void broadcast() {
    const auto run_of = [&](std::uint32_t owner, std::uint32_t s) {
      return segments_.cut(share_of(total_, ranks_ - 1, owner - (owner > root_ ? 1 : 0)), s);
    };
    for (std::uint32_t s = 0; ranks_ > 1 && s < segments_.in(share_of(total_, ranks_ - 1, 0).count); ++s) {
      if (rank_ == root_) {
        for_others([&](std::uint32_t peer) { send_input(peer, s, run_of(peer, s)); });
        continue;
      }
      const Share own = run_of(rank_, s);
      const std::uint32_t stored = plan_.add_store(root_, 2 * s, own);
      for_others([&](std::uint32_t peer) {
        if (peer == root_) return;
        plan_.add({Kind::send_output, peer, (2 * s) + 1, 0, own.begin, own.count, stored});
        plan_.add_store(peer, (2 * s) + 1, run_of(peer, s));
      });
    }
  }

  /// Each rank that gives a tensor sends one range of it to each rank that gets a result, which folds or joins them.
  void exchange_shares() {
    const CollectiveSpec& spec = layout_.spec;
    const bool gives = gives_tensor(spec, rank_);
    const std::uint32_t stripes = segments_.in(layout_.longest_share());
    for (std::uint32_t s = 0; s < stripes; ++s) {
      for_others([&](std::uint32_t peer) {
        if (gives && gets_result(spec, peer)) send_input(peer, s, segments_.cut(layout_.sent_to(peer), s));
      });
      if (!gets_result(spec, rank_)) continue;
      const Share own = segments_.cut(layout_.sent_to(rank_), s);
      const std::size_t output = segments_.cut(layout_.received_from(rank_), s).begin;
      if (traits_of(spec).reduces) {
        plan_.add({Kind::fold, Plan::none, 0, own.begin, output, own.count}, everyone_, 2 * s);
        continue;
      }
      if (gives) plan_.add({Kind::copy, Plan::none, 0, own.begin, output, own.count});
      for_others([&](std::uint32_t peer) {
        if (gives_tensor(spec, peer)) plan_.add_store(peer, 2 * s, segments_.cut(layout_.received_from(peer), s));
      });
    }
  }

 private:
  using Kind = Plan::Move::Kind;

  /// Segments on their way to one peer: enough to fill a fast network, and few enough to stay in cache.
  static constexpr std::uint32_t window = 8;

  /// Calls `f` for every other rank. Each rank starts with its successor, so that they do not all send to one at once.
  template <class F>
  void for_others(F f) const {
    for (std::uint32_t places = 1; places < ranks_; ++places) f(layout_.topology.ahead(places));
  }

  std::uint32_t& gate(std::uint32_t peer, std::uint32_t stripe) { return gates_[(peer * window) + (stripe % window)]; }

  /// The first segment travels with the spec, which saves a hop. A rank that is late must buffer it, so only a small
  /// group does that.
  void send_input(std::uint32_t peer, std::uint32_t stripe, Share run) {
    const bool early = stripe == 0 && layout_.topology.direct;
    gate(peer, stripe) =
        plan_.add({Kind::send_input, peer, 2 * stripe, run.begin, 0, run.count, gate(peer, stripe), early});
  }

  Plan& plan_;
  const Layout& layout_;
  const Segments segments_;
  const std::uint32_t root_;
  const std::uint32_t ranks_;
  const std::uint32_t rank_;
  const std::size_t total_;
  std::vector<std::uint32_t> everyone_;
  std::vector<std::uint32_t> gates_;
};

}  // namespace

void plan_directly(Plan& plan, const Layout& layout, bool in_place, Segments segments) {
  using enum CollectiveSpec::Kind;
  DirectPlanner planner(plan, layout, segments);
  const CollectiveSpec::Kind kind = layout.spec.kind;
  if (Plan::swaps(layout, segments.length)) {
    planner.swap(in_place);
  } else if (kind == all_reduce || kind == reduce) {
    planner.reduce(kind == all_reduce);
  } else if (kind == broadcast) {
    planner.broadcast();
  } else {
    planner.exchange_shares();
  }
}

}  // namespace coterie::detail
