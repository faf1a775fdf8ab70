// The plans for a group that is large, or has several ranks on each of several hosts. Segments stream along a `Route`,
// so a rank needs only a few links, and a segment enters a host once.

#include <algorithm>
#include <bit>

#include "collective/plan.hpp"

namespace coterie::detail {
namespace {

class RoutedPlanner {
 public:
  RoutedPlanner(Plan& plan, const Layout& layout, Segments longest)
      : plan_(plan),
        layout_(layout),
        topology_(layout.topology),
        whole_{0, layout.spec.shape.elements()},
        bytes_(whole_.count * size_of(layout.spec.dtype)),
        longest_(longest),
        segments_(choose_segments()),
        stripes_(segments_.in(whole_.count)) {}

  void all_reduce() {
    const bool by_tree = reduces_by_tree();
    const std::uint32_t top = by_tree ? 0 : end_of_chain();
    const Route up = by_tree ? topology_.binary_tree(top) : topology_.chain(!any_order());
    const Route down = by_tree ? up : topology_.ring(top);
    for (std::uint32_t s = 0; s < stripes_; ++s) {
      const Share run = segments_.cut(whole_, s);
      spread(down, s, fold_towards_root(up, s, {.kind = Kind::fold, .output = run.begin}));
    }
  }

  void reduce() {
    const auto root = static_cast<std::uint32_t>(layout_.spec.root);
    const bool by_tree = reduces_by_tree();
    const std::uint32_t top = by_tree ? root : end_of_chain();
    const Route up = by_tree ? topology_.binary_tree(root) : topology_.chain(!any_order());
    for (std::uint32_t s = 0; s < stripes_; ++s) {
      const Share run = segments_.cut(whole_, s);
      const Plan::Move keep{.kind = Kind::fold, .output = run.begin};
      const Plan::Move hand_over{.kind = Kind::pass, .peer = root, .tag = down_tag(s), .passed = run.count};
      fold_towards_root(up, s, top == root ? keep : hand_over);
      if (topology_.rank == root && top != root) plan_.add_store(top, down_tag(s), run);
    }
  }

  /// The results come back down the chain. Each rank keeps its own share, and passes on the lower ranks'.
  void reduce_scatter() {
    const Route up = topology_.chain(true);
    const Share own = layout_.sent_to(topology_.rank);
    for (std::uint32_t s = 0; s < stripes_; ++s) {
      const Share run = segments_.cut(whole_, s);
      const std::size_t begin = std::clamp(own.begin, run.begin, run.begin + run.count);
      const std::size_t end = std::clamp(own.begin + own.count, run.begin, run.begin + run.count);
      const Plan::Move down{.kind = Kind::pass,
                            .peer = topology_.rank - 1,
                            .tag = down_tag(s),
                            .output = begin == end ? 0 : begin - own.begin,
                            .count = end - run.begin,
                            .kept = {begin - run.begin, end - begin},
                            .passed = begin - run.begin};
      fold_towards_root(up, s, down);
      if (up.parent) plan_.add(down, {&*up.parent, 1}, down_tag(s));
    }
  }

  void broadcast() {
    const auto root = static_cast<std::uint32_t>(layout_.spec.root);
    const Route down = bytes_ <= topology_.ranks * hop_bytes ? topology_.binary_tree(root) : topology_.ring(root);
    for (std::uint32_t s = 0; s < stripes_; ++s) spread(down, s, Plan::none);
  }

  /// Each rank's block goes round the ring of hosts.
  void all_gather() {
    const std::uint32_t ranks = topology_.ranks;
    const auto rank_behind = [&](std::uint32_t places) {
      return topology_.by_host()[(topology_.position() + ranks - places) % ranks];
    };
    const std::uint32_t next = rank_behind(ranks - 1);
    for (std::uint32_t places = 0; places < ranks; ++places) {
      const std::uint32_t origin = rank_behind(places);
      const Share block = layout_.received_from(origin);
      for (std::uint32_t s = 0; s < longest_.in(block.count); ++s) {
        const Share run = longest_.cut(block, s);
        const std::uint32_t tag = (s * ranks) + origin;
        if (places == 0) {
          plan_.add({Kind::send_input, next, tag, run.begin - block.begin, 0, run.count});
          plan_.add({Kind::copy, Plan::none, 0, run.begin - block.begin, run.begin, run.count});
          continue;
        }
        const std::uint32_t stored = plan_.add_store(rank_behind(1), tag, run);
        if (origin != next) plan_.add({Kind::send_output, next, tag, 0, run.begin, run.count, stored});
      }
    }
  }

 private:
  using Kind = Plan::Move::Kind;

  /// About as many bytes take as long to cross a link as a hop does.
  static constexpr std::size_t hop_bytes = std::size_t{32} << 10U;

  static std::uint32_t up_tag(std::uint32_t stripe) { return 3 * stripe; }
  static std::uint32_t down_tag(std::uint32_t stripe) { return (3 * stripe) + 1; }
  static std::uint32_t credit_tag(std::uint32_t stripe) { return (3 * stripe) + 2; }

  /// Short segments fill a long chain sooner, and long ones need fewer messages.
  Segments choose_segments() const {
    const std::size_t width = size_of(layout_.spec.dtype);
    const std::size_t product = bytes_ / (2 * std::size_t{topology_.ranks}) * hop_bytes;
    const std::size_t best = std::size_t{1} << (static_cast<unsigned>(std::bit_width(product)) / 2);
    return {std::min(longest_.length, std::max(best, hop_bytes) / width)};
  }

  /// Integers give the same bits in any order.
  bool any_order() const { return topology_.tree || layout_.spec.dtype <= DType::u64; }
  /// A tree takes log N hops, not N, but its inner ranks send the tensor three times, not twice.
  bool reduces_by_tree() const {
    return any_order() && bytes_ <= (topology_.tree ? 2 * hop_bytes * topology_.ranks : segment_bytes);
  }
  std::uint32_t end_of_chain() const { return any_order() ? topology_.by_host().back() : topology_.ranks - 1; }

  /// Folds a segment of the input into the children's partial results, and sends that to the parent. The root does
  /// `last` with it instead, and returns that move.
  std::uint32_t fold_towards_root(const Route& route, std::uint32_t stripe, Plan::Move last) {
    const Share run = segments_.cut(whole_, stripe);
    const Plan::Move upwards{
        .kind = Kind::pass, .peer = route.parent.value_or(0), .tag = up_tag(stripe), .passed = run.count};
    Plan::Move move = route.parent ? upwards : last;
    move.input = run.begin;
    move.count = run.count;
    move.partials = {true, route.parent.has_value(), topology_.ranks};

    // A link's reader never pauses, so a rank sends a batch only once its parent has dealt with the one before last.
    const auto batch = static_cast<std::uint32_t>(4 * (longest_.length / segments_.length));
    if (route.parent && stripe >= 2 * batch && stripe % batch == 0)
      credit_ = plan_.await_signal(*route.parent, credit_tag(stripe));
    move.after = credit_;

    const CollectiveSpec& spec = layout_.spec;
    if (route.children.empty() && partial_dtype(Reduce{spec.reduce}, spec.dtype) == spec.dtype) {
      move.kind = Kind::send_input;
      return plan_.add(move);
    }
    std::vector<std::uint32_t> terms = route.children;
    terms.push_back(topology_.rank);
    const std::uint32_t folded = plan_.add(move, terms, up_tag(stripe));
    if (const std::uint32_t freed = stripe + 1 + batch; freed % batch == 0 && freed < stripes_) {
      for (const std::uint32_t child : route.children) plan_.add_signal(child, credit_tag(freed), folded);
    }
    return folded;
  }

  /// Sends a segment from the root to all. The root has it in its output once `made` has ended, or else in its input.
  void spread(const Route& route, std::uint32_t stripe, std::uint32_t made) {
    const Share run = segments_.cut(whole_, stripe);
    if (route.parent) made = plan_.add_store(*route.parent, down_tag(stripe), run);
    const Kind kind = made == Plan::none ? Kind::send_input : Kind::send_output;
    for (const std::uint32_t child : route.children)
      plan_.add({kind, child, down_tag(stripe), run.begin, run.begin, run.count, made});
  }

  Plan& plan_;
  const Layout& layout_;
  const Topology& topology_;
  const Share whole_;
  const std::size_t bytes_;
  const Segments longest_;
  const Segments segments_;
  const std::uint32_t stripes_;
  std::uint32_t credit_ = Plan::none;
};

}  // namespace

bool plan_on_routes(Plan& plan, const Layout& layout, Segments segments) {
  using enum CollectiveSpec::Kind;
  const CollectiveSpec& spec = layout.spec;
  if (traits_of(spec).reduces && !partial_dtype(Reduce{spec.reduce}, spec.dtype)) return false;
  RoutedPlanner planner(plan, layout, segments);
  if (spec.kind == all_reduce) {
    planner.all_reduce();
  } else if (spec.kind == reduce) {
    planner.reduce();
  } else if (spec.kind == reduce_scatter) {
    planner.reduce_scatter();
  } else if (spec.kind == broadcast) {
    planner.broadcast();
  } else if (spec.kind == all_gather) {
    planner.all_gather();
  } else {
    return false;
  }
  return true;
}

}  // namespace coterie::detail
