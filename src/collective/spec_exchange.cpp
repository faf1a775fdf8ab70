#include "collective/spec_exchange.hpp"

#include <algorithm>

#include "wire/data_codec.hpp"

namespace coterie::detail {
namespace {

/// A round is cut into messages of about this size, far below the least `Quotas::frame_bytes`.
constexpr std::size_t longest_message = std::size_t{1} << 20U;
constexpr std::size_t most_kept_bytes = std::size_t{256} << 10U;

}  // namespace

void SpecExchange::reset() noexcept {
  for (Entry& entry : entries_) entry.present = entry.moved = false;
  store_.clear(most_kept_bytes);
  present_ = unbroken_ = 0;
  next_round_ = 1;
  joiners_ = false;
}

std::span<const std::byte> SpecExchange::packed_spec(std::uint32_t rank) const noexcept {
  const std::size_t length = entries_[rank].head.spec_bytes;
  return {data_of(rank).data() - length, length};
}

CollectiveSpec SpecExchange::spec_of(std::uint32_t rank) const { return unpack_spec(packed_spec(rank)); }

inline std::byte* SpecExchange::add(EntryHead head) {
  constexpr std::size_t alignment = 16;
  const std::size_t data_at = (store_.size() + head.spec_bytes + alignment - 1) / alignment * alignment;
  store_.extend(data_at + head.data_bytes - store_.size());
  Entry& entry = entries_[head.rank];
  entry.head = head;
  entry.data_at = data_at;
  entry.present = true;
  joiners_ = joiners_ || head.joiners != 0;
  ++present_;
  return store_.data() + data_at - head.spec_bytes;
}

void SpecExchange::start(const CollectiveSpec& spec, bool joiners, std::span<const std::byte> data,
                         const Layout* tensor, bool sent) {
  if (own_.empty() || spec != packed_) {
    own_.clear(most_kept_bytes);
    own_.extend(sizeof(EntryHead));
    pack(own_, packed_ = spec);
  }
  const std::span<const std::byte> packed = own_.bytes().subspan(sizeof(EntryHead));
  EntryHead head{topology_.rank, joiners ? 1U : 0U, static_cast<std::uint32_t>(packed.size())};
  const bool varies = tensor != nullptr && topology_.flat && (tensor->kind.deals || tensor->kind.to_root);
  std::span<const std::byte> part = data;
  // The last turn is for this rank's own entry.
  for (std::uint32_t places = topology_.flat && !sent ? 1 : topology_.ranks; places <= topology_.ranks; ++places) {
    const std::uint32_t target = topology_.ahead(places);
    if (varies) {
      const Share share = gets_result(spec, target) ? tensor->sent_to(target) : Share();
      part = data.subspan(share.begin * size_of(spec.dtype), share.count * size_of(spec.dtype));
    }
    head.data_bytes = static_cast<std::uint32_t>(part.size());
    std::memcpy(own_.data(), &head, sizeof head);
    if (target != topology_.rank) sink_.send_round(target, own_.bytes(), part);
  }
  std::byte* place = add(head);
  copy_bytes(place, packed.data(), packed.size());
  copy_bytes(place + packed.size(), part.data(), part.size());
  if (!topology_.flat) advance();
}

void SpecExchange::on_round(std::span<const std::byte> entries) {
  do {
    EntryHead head;
    if (entries.size() >= sizeof head) std::memcpy(static_cast<void*>(&head), entries.data(), sizeof head);
    const std::size_t length = std::size_t{head.spec_bytes} + head.data_bytes;
    if (sizeof head + length > entries.size()) throw Error(Code::data_loss, "it sent an entry that is cut short");
    if (head.rank >= topology_.ranks || head.rank == topology_.rank || entries_[head.rank].present)
      throw Error(Code::data_loss, "it sent an entry out of turn");
    copy_bytes(add(head), entries.data() + sizeof head, length);
    entries = entries.subspan(sizeof head + length);
  } while (!entries.empty());
  if (!topology_.flat) advance();
}

/// Sends each round once all its entries are here, so that it takes one message.
void SpecExchange::advance() {
  const std::uint32_t ranks = topology_.ranks;
  while (unbroken_ < ranks && has(topology_.behind(unbroken_))) ++unbroken_;
  for (; next_round_ < ranks && std::min(next_round_, ranks - next_round_) <= unbroken_; next_round_ *= 2)
    pass_on(next_round_);
}

void SpecExchange::flush() {
  for (std::uint32_t round = next_round_; !topology_.flat && round < topology_.ranks; round *= 2) pass_on(round);
}

/// Sends those entries of the round that are here and have not been sent.
void SpecExchange::pass_on(std::uint32_t round) {
  std::span<const std::byte> tail;
  const auto send = [&] {
    if (!message_.empty()) sink_.send_round(topology_.ahead(round), message_.bytes(), std::exchange(tail, {}));
    message_.clear(most_kept_bytes);
  };
  message_.clear(most_kept_bytes);
  for (std::uint32_t move = round; move < std::min(2 * round, topology_.ranks); ++move) {
    const std::uint32_t origin = topology_.behind(move - round);
    if (!has(origin) || std::exchange(entries_[move].moved, true)) continue;
    if (message_.size() > longest_message) send();
    message_.append(tail);
    message_.append(std::as_bytes(std::span(&entries_[origin].head, 1)));
    message_.append(packed_spec(origin));
    tail = data_of(origin);
  }
  send();
}

bool SpecExchange::needs(std::uint32_t rank) const noexcept {
  if (rank == topology_.rank) return false;
  if (topology_.flat) return !has(rank);
  const std::uint32_t round = topology_.distance(rank, topology_.rank);
  if (!std::has_single_bit(round)) return false;
  for (std::uint32_t places = round; places < std::min(2 * round, topology_.ranks); ++places) {
    if (!has(topology_.behind(places))) return true;
  }
  return false;
}

bool SpecExchange::alike() const noexcept {
  const std::span<const std::byte> own = own_.bytes().subspan(sizeof(EntryHead));
  for (std::uint32_t rank = 0; rank < topology_.ranks; ++rank) {
    if (rank == topology_.rank) continue;
    const std::span<const std::byte> spec = packed_spec(rank);
    if (spec.size() != own.size() || std::memcmp(spec.data(), own.data(), own.size()) != 0) return false;
  }
  return true;
}

std::size_t SpecExchange::held_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const Entry& entry : entries_) bytes += entry.present ? entry.head.data_bytes : 0;
  return bytes;
}

}  // namespace coterie::detail
