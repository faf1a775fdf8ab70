#include "collective/short_path.hpp"

#include <algorithm>

#include "base/own_loop.hpp"
#include "collective/small_result.hpp"

namespace coterie::detail {
namespace {

constexpr std::size_t most_known = 8;
constexpr int most_polls = 1500;
constexpr unsigned longest_pause = 64;

std::size_t padded(std::size_t bytes) noexcept {
  return (bytes + sizeof(std::max_align_t) - 1) / sizeof(std::max_align_t);
}

}  // namespace

ShortPath::Signature::Signature(const IntoCall& call) noexcept
    : arguments(static_cast<std::uint64_t>(call.kind) | (static_cast<std::uint64_t>(call.reduce) << 8U) |
                (static_cast<std::uint64_t>(call.from.dtype()) << 16U) |
                (static_cast<std::uint64_t>(call.to.dtype()) << 24U) | (static_cast<std::uint64_t>(call.root) << 32U)),
      from_bytes(call.from.bytes().size()),
      to_bytes(call.to.bytes().size()) {}

ShortPath::Known* ShortPath::find(const Signature& signature) noexcept {
  for (Known& known : known_) {
    if (known.signature == signature) return &known;
  }
  return nullptr;
}

void ShortPath::learn(const IntoCall& call, const Layout& layout, std::size_t from_bytes, std::size_t to_bytes,
                      std::uint64_t number) {
  const Signature signature(call);
  Known* known = find(signature);
  if (known != nullptr && number < known->valid_below) return;
  const CollectiveSpec& spec = layout.spec;
  const std::uint32_t rank = topology_.rank;
  const bool is_barrier = spec.kind == CollectiveSpec::Kind::barrier;
  const std::size_t width = is_barrier ? 0 : size_of(spec.dtype);
  Known made{signature, spec, RoundFrame::next_longer(number), from_bytes, to_bytes};
  made.in_place =
      spec.kind != CollectiveSpec::Kind::all_to_all && layout.sent_to(rank).begin == layout.received_from(rank).begin;
  if (!is_barrier && writes_result(spec, rank))
    made.givers = layout.kind.from_root ? Share{static_cast<std::size_t>(spec.root), 1} : Share{0, topology_.ranks};

  ByteQueue entry;
  entry.extend(sizeof(EntryHead));
  pack(entry, spec);
  terms_.resize(std::max(terms_.size(), topology_.ranks * padded(layout.longest_share() * width)));
  const auto range_between = [&](std::uint32_t source, std::uint32_t target) {
    const Share share = gives_tensor(spec, source) && gets_result(spec, target) ? layout.sent_to(target) : Share();
    return Share{share.begin * width, share.count * width};
  };
  const auto frame_between = [&](std::uint32_t source, std::uint32_t target) {
    const std::size_t bytes = range_between(source, target).count;
    const EntryHead head{source, 0, static_cast<std::uint32_t>(entry.size() - sizeof head),
                         static_cast<std::uint32_t>(bytes)};
    std::memcpy(entry.data(), &head, sizeof head);
    return RoundFrame(
        {group_, {0, number}, source, target, entry.bytes(), std::as_bytes(std::span(terms_)).first(bytes)});
  };
  for (std::uint32_t other = 0; other < topology_.ranks; ++other) {
    made.exchanges.at(other) = {frame_between(rank, other), frame_between(other, rank), range_between(rank, other),
                                range_between(other, rank).count};
  }
  if (known == nullptr && known_.size() < most_known) return known_.push_back(std::move(made));
  *(known != nullptr ? known : &known_[oldest_++ % most_known]) = std::move(made);
}

ShortPath::Outcome ShortPath::attempt(const IntoCall& call, std::uint64_t number) {
  if (calls_to_skip_ != 0) {
    --calls_to_skip_;
    return Outcome::not_tried;
  }
  Known* known = find(Signature(call));
  if (known == nullptr || number >= known->valid_below) return Outcome::not_tried;
  const std::byte* from = call.from.bytes().data();
  std::byte* to = call.to.bytes().data();
  const bool apart = !std::less()(from, to + known->to_bytes) || !std::less()(to, from + known->from_bytes);
  if (!apart && (from != to || !known->in_place)) return Outcome::not_tried;

  const std::uint32_t ranks = topology_.ranks;
  std::array<Link*, Topology::most_flat> links{};
  for (std::uint32_t places = 1; places < ranks; ++places) {
    const std::uint32_t other = topology_.ahead(places);
    links[other] = links_.quiet_link_to(members_[other]);
    if (links[other] == nullptr) return Outcome::not_tried;
  }
  OwnLoop& loop = *OwnLoop::current();
  if (!loop.grant_polls(most_polls)) return Outcome::not_tried;

  for (std::uint32_t places = 1; places < ranks; ++places) {
    Exchange& exchange = known->exchanges[topology_.ahead(places)];
    links[topology_.ahead(places)]->write_frame(exchange.sent_frame.with_number(number),
                                                {from + exchange.sent.begin, exchange.sent.count});
    links_.count(exchange.sent.count, 0);
  }

  std::array<const std::byte*, Topology::most_flat> terms{};
  std::array<std::size_t, Topology::most_flat> frame_bytes{};
  int polls = most_polls;
  for (std::uint32_t places = 1; places < ranks; ++places) {
    const std::uint32_t other = topology_.behind(places);
    Exchange& exchange = known->exchanges[other];
    const std::span<const std::byte> expected = exchange.expected_frame.with_number(number);
    std::span<const std::byte> arrived = links[other]->peek();
    for (; arrived.empty() && polls != 0; --polls) arrived = links[other]->peek();
    frame_bytes[other] = expected.size() + exchange.expected_bytes;
    if (arrived.size() < frame_bytes[other] || std::memcmp(arrived.data(), expected.data(), expected.size()) != 0) {
      loop.return_polls(polls);
      if (arrived.empty()) calls_to_skip_ = std::exchange(next_pause_, std::min((2 * next_pause_) + 1, longest_pause));
      return Outcome::rounds_sent;
    }
    terms[other] = arrived.data() + expected.size();
  }
  loop.return_polls(polls);
  next_pause_ = 0;

  const Exchange& own = known->exchanges[topology_.rank];
  const std::size_t term_bytes = known->exchanges[known->givers.begin].expected_bytes;
  for (std::uint32_t other = 0; traits_of(known->spec).reduces && other < known->givers.count; ++other) {
    if (other == topology_.rank) continue;
    auto* aligned = reinterpret_cast<std::byte*>(terms_.data() + (other * padded(term_bytes)));
    copy_bytes(aligned, std::exchange(terms[other], aligned), term_bytes);
  }
  terms[topology_.rank] = from + own.sent.begin;
  write_small_result(
      known->spec, combine_, std::span(terms).subspan(known->givers.begin, known->givers.count),
      [term_bytes](std::uint32_t /*giver*/) { return term_bytes; }, to);
  for (std::uint32_t other = 0; other < ranks; ++other) {
    if (other == topology_.rank) continue;
    links[other]->skip(frame_bytes[other]);
    links_.count(0, known->exchanges[other].expected_bytes);
  }
  return Outcome::done;
}

}  // namespace coterie::detail
