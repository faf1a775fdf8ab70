#pragma once

#include <coterie/cluster/device_name.hpp>

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "collective/operands.hpp"
#include "collective/plan_run.hpp"
#include "collective/spec_exchange.hpp"
#include "wire/messages.hpp"

namespace coterie::detail {

/// One collective on one member, without I/O: a `SpecExchange` and then, unless that has carried the tensors, a
/// `PlanRun`. Other members' messages may come before it is started here. No result is written before the members have
/// agreed. An `Error` from any method means that it cannot go on.
class Collective : private SpecExchange::Sink, private PlanRun::Sink {
 public:
  /// No method may call back into the collective.
  class Host {
   public:
    virtual void send(std::uint32_t rank, DataMessage&& message) = 0;
    virtual void expect(std::uint32_t rank) = 0;
    /// See `PlanRun::Sink`.
    virtual std::shared_ptr<void> guard_send(CollectiveId collective, std::uint32_t move, Buffer buffer) = 0;
    virtual std::shared_ptr<const Plan> plan(const Layout& layout, bool in_place) = 0;

   protected:
    ~Host() = default;
  };

  /// What all the collectives of one group share.
  struct Setting {
    Host& host;
    std::uint64_t group = 0;
    const Topology& topology;
    std::span<const DeviceName> members;
    std::shared_ptr<Allocator> allocator;
    Combine combine = nullptr;
  };

  explicit Collective(const Setting& setting)
      : setting_(setting),
        exchange_(setting.topology, *this),
        moves_(setting.topology, setting.allocator, setting.combine, *this),
        terms_(setting.topology.ranks) {}
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  /// Drops every tensor, so that the object can be reused for another collective.
  void reset();

  void start(CollectiveSpec&& spec, Operands&& operands, bool joiners);
  void on_round(std::uint32_t from, const Round& round);
  void on_piece(std::uint32_t from, Piece&& piece);
  void on_send_ended(std::uint32_t move) { moves_.on_send_ended(move); }
  /// See `Link::Owner::place`.
  Tensor place_for(std::uint32_t from, std::uint32_t tag, DType dtype, std::size_t length) const {
    return moves_.place_for(from, tag, dtype, length);
  }
  /// See `SpecExchange::flush`.
  void flush_exchange() { exchange_.flush(); }
  /// Performs the moves that are ready, until about `budget` bytes have been processed.
  void work(std::size_t budget) { moves_.work(budget); }
  bool has_work() const noexcept { return moves_.has_work(); }

  bool started() const noexcept { return started_; }
  bool done() const noexcept { return exchange_.complete() && (mismatch_ || moves_.done()); }
  /// Adds the ranks that may be waiting for a piece from this one. Returns false if it cannot tell them yet.
  bool add_dependants(std::set<std::uint32_t>& ranks) const;
  /// Whether the collective still awaits a message directly from `rank`.
  bool needs(std::uint32_t rank) const { return exchange_.complete() ? moves_.needs(rank) : exchange_.needs(rank); }
  /// The ranks whose spec has not arrived or, once all have, the ranks whose pieces are still due.
  std::vector<std::uint32_t> missing() const;
  CollectiveSpec::Kind kind() const noexcept { return spec_.kind; }
  std::size_t held_bytes() const noexcept { return exchange_.held_bytes() + moves_.held_bytes(); }

  // These are valid once `done` is true.
  const std::optional<Error>& mismatch() const noexcept { return mismatch_; }
  /// Whether the result has yet to be written to the caller's memory, by `write_to_caller`.
  bool has_result_for_caller() const noexcept { return small_ && into_ && !mismatch_; }
  void write_to_caller() noexcept { write_small(to_); }
  /// Empty if the result is in the caller's memory.
  Tensor take_result();
  std::vector<Tensor> take_list() noexcept { return std::move(moves_.memory.outputs); }
  std::size_t result_bytes() const noexcept;
  bool joiners() const noexcept { return exchange_.joiners(); }

  CollectiveId id{};

 protected:
  ~Collective() = default;

 private:
  void send_round(std::uint32_t target, std::span<const std::byte> entries, std::span<const std::byte> tail) override;
  void send_piece(std::uint32_t target, std::uint32_t tag, Tensor tensor) override;
  std::shared_ptr<void> guard_send(std::uint32_t move, Buffer buffer) override {
    return setting_.host.guard_send(id, move, std::move(buffer));
  }
  void expect(std::uint32_t rank) override { setting_.host.expect(rank); }

  Layout layout() const noexcept { return {spec_, counts_, setting_.topology}; }
  [[noreturn]] void refuse_message(std::uint32_t from, std::string_view why) const;
  void end_exchange();
  bool compare_specs();
  void gather_small();
  void write_small(std::byte* out) noexcept;
  void admit_plan();
  void reuse_input(bool may_overwrite);
  void allocate_output();
  void begin_large();
  void begin_lists();

  const Setting& setting_;
  SpecExchange exchange_;
  PlanRun moves_;
  /// This member's and, once the members have agreed, the root's.
  CollectiveSpec spec_;
  Counts counts_;
  bool started_ = false;
  bool small_ = false;
  bool into_ = false;
  bool in_place_ = false;
  std::byte* to_ = nullptr;
  std::optional<Error> mismatch_;

  std::vector<CollectiveSpec> specs_;
  /// For a small collective: the elements for this rank, from each member that gives any.
  std::vector<const std::byte*> terms_;
  std::size_t term_count_ = 0;
  /// The length of each, unless there are counts.
  std::size_t term_bytes_ = 0;
};

}  // namespace coterie::detail
