#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/byte_queue.hpp"
#include "collective/layout.hpp"

namespace coterie::detail {

/// The exchange that opens every collective, on one member and without I/O. It gives each rank every rank's *entry*:
/// its spec, and its tensor if that is small. In a `flat` group each rank sends its own to every other. Otherwise, in
/// round k of ceil(log2(ranks)), a rank sends the one 2^k ahead the entries of itself and the 2^k - 1 behind it.
class SpecExchange {
 public:
  class Sink {
   public:
    /// Must not call back. See `Round` for the two spans.
    virtual void send_round(std::uint32_t target, std::span<const std::byte> entries,
                            std::span<const std::byte> tail) = 0;

   protected:
    ~Sink() = default;
  };

  SpecExchange(const Topology& topology, Sink& sink) : topology_(topology), sink_(sink), entries_(topology.ranks) {}
  void reset() noexcept;

  /// With `tensor`, `data` is a small tensor of that layout, of which a flat group sends each rank only what it needs.
  /// With `sent`, that has been done.
  void start(const CollectiveSpec& spec, bool joiners, std::span<const std::byte> data, const Layout* tensor,
             bool sent);
  /// Throws `data_loss` for an entry that is malformed or comes twice.
  void on_round(std::span<const std::byte> entries);
  /// Passes on entries without waiting for whole rounds, so that every rank learns who is missing.
  void flush();

  bool complete() const noexcept { return present_ == topology_.ranks; }
  bool has(std::uint32_t rank) const noexcept { return entries_[rank].present; }
  /// Whether an entry is still to come straight from `rank`.
  bool needs(std::uint32_t rank) const noexcept;
  std::size_t held_bytes() const noexcept;

  // These are valid once it is `complete`.
  bool joiners() const noexcept { return joiners_; }
  /// Whether all specs are the same.
  bool alike() const noexcept;
  CollectiveSpec spec_of(std::uint32_t rank) const;
  /// Aligned for any element.
  std::span<const std::byte> data_of(std::uint32_t rank) const noexcept {
    return {store_.bytes().data() + entries_[rank].data_at, entries_[rank].head.data_bytes};
  }

 private:
  struct Entry {
    EntryHead head{};
    /// In `store_`, where the spec comes just before the data.
    std::size_t data_at = 0;
    bool present = false;
    /// Whether the move with this entry's index has been made. Move m passes on the entry of the rank that is
    /// m - bit_floor(m) behind, to the one that is bit_floor(m) ahead.
    bool moved = false;
  };

  std::span<const std::byte> packed_spec(std::uint32_t rank) const noexcept;
  /// Returns the place for the entry's spec and data.
  std::byte* add(EntryHead head);
  void advance();
  void pass_on(std::uint32_t round);

  const Topology& topology_;
  Sink& sink_;
  std::vector<Entry> entries_;
  ByteQueue store_;
  /// This rank's head and spec, and the spec that was last packed there.
  ByteQueue own_;
  CollectiveSpec packed_;
  ByteQueue message_;
  std::uint32_t present_ = 0;
  /// The distance of the first round that has not been sent whole.
  std::uint32_t next_round_ = 1;
  /// The entries of this rank and of so many less one behind it are present.
  std::uint32_t unbroken_ = 0;
  bool joiners_ = false;
};

}  // namespace coterie::detail
