#pragma once

#include <coterie/cluster/device_name.hpp>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "collective/plan.hpp"
#include "wire/collective_messages.hpp"

namespace coterie::detail {

/// One collective on one member, without I/O: pieces go in, and pieces come out. Other members' pieces may come before
/// it is started here. An `Error` from any method means that it cannot go on.
class Collective {
 public:
  class Host {
   public:
    /// `send` and `expect` must not call back into the collective. The host fills in the piece's group and id.
    virtual void send(Collective& from, std::uint32_t rank, Piece&& piece) = 0;
    virtual void expect(std::uint32_t rank) = 0;
    /// A guard that holds `buffer`, and whose destruction leads to a later `on_send_ended(move)`.
    virtual std::shared_ptr<void> guard_send(Collective& from, std::uint32_t move, Buffer buffer) = 0;
    virtual std::shared_ptr<const Plan> plan(const CollectiveSpec& spec) = 0;

   protected:
    ~Host() = default;
  };

  /// What all the collectives of one group share.
  struct Setting {
    Host& host;
    SpecExchange exchange;
    std::span<const DeviceName> members;
    std::shared_ptr<Allocator> allocator;
    Combine combine;
  };

  explicit Collective(const Setting& setting);
  /// Drops every tensor, so that the object can be reused for another collective.
  void reset();

  /// For a list collective, `tensor` is the table that describes `list`.
  void start(CollectiveSpec spec, Tensor tensor, std::vector<Tensor>&& list, bool joiners);
  void on_piece(std::uint32_t from, Piece&& piece);
  void on_send_ended(std::uint32_t move);
  /// See `Link::Owner::place`.
  Tensor place_for(std::uint32_t from, std::uint32_t tag, DType dtype, std::size_t length) const;
  /// Forwards the `SpecExchange` entries without waiting for whole rounds, so that every rank learns who is missing.
  void flush_exchange();
  /// Performs the moves that are ready, until about `budget` bytes have been processed.
  void work(std::size_t budget);
  bool has_work() const noexcept { return next_ready_ < ready_.size(); }

  bool started() const noexcept { return started_; }
  bool done() const noexcept { return exchanged_ && moves_left_ == 0; }
  /// Whether only this member's neighbours in the `SpecExchange` can be waiting for it.
  bool is_small() const noexcept;
  /// Whether the collective still awaits a piece directly from `rank`.
  bool needs(std::uint32_t rank) const;
  /// The ranks whose spec has not arrived or, once all have, the ranks whose pieces are still due.
  std::vector<std::uint32_t> missing() const;
  CollectiveSpec::Kind kind() const noexcept { return own_spec().kind; }
  std::size_t held_bytes() const noexcept;

  // These are valid once `done` is true.
  const std::optional<Error>& mismatch() const noexcept { return mismatch_; }
  Tensor take_result() noexcept {
    return gets_result(own_spec(), setting_.exchange.rank) ? std::move(output_) : Tensor();
  }
  std::vector<Tensor> take_list() noexcept { return std::move(outputs_); }
  bool joiners() const noexcept { return joiners_; }

  CollectiveId id{};

 private:
  struct Entry {
    bool present = false;
    bool joiners = false;
    /// Whether the `SpecExchange` move with this entry's index has been sent.
    bool moved = false;
    CollectiveSpec spec{};
    Tensor tensor{};
  };

  struct Progress {
    std::uint32_t arrived = 0;
    /// For a store, its piece; for a fold, one for each rank.
    std::vector<Tensor> pieces{};
  };

  const CollectiveSpec& own_spec() const noexcept { return entries_[setting_.exchange.rank].spec; }
  const Tensor& input_of(std::uint32_t peer) const noexcept { return inputs_.empty() ? input_ : inputs_[peer]; }
  const Tensor& output_of(std::uint32_t peer) const noexcept { return outputs_.empty() ? output_ : outputs_[peer]; }

  void advance_exchange();
  void pass_on(std::uint32_t move);
  void end_exchange();
  void finish_small(const CollectiveSpec& spec);
  void begin_large(const CollectiveSpec& spec);
  void begin_lists();
  void begin_plan();
  void take_segment(std::uint32_t from, std::uint32_t tag, Tensor tensor);
  void release(std::uint32_t move);
  void perform(std::uint32_t move);
  void complete(std::uint32_t move);
  Tensor output_for(const CollectiveSpec& spec, Tensor& own) const;

  const Setting& setting_;
  std::vector<Entry> entries_;
  std::uint32_t present_ = 0;
  std::uint32_t next_round_ = 1;
  bool started_ = false;
  bool exchanged_ = false;
  bool flushed_ = false;
  bool joiners_ = false;
  std::optional<Error> mismatch_;

  Tensor input_;
  Tensor output_;
  /// By rank. A list collective has `outputs_` in place of `output_`, and `all_to_all_list` has `inputs_` too.
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
  Reduce reduce_ = Reduce::sum;
  std::shared_ptr<const Plan> plan_;
  std::vector<Progress> progress_;
  std::vector<std::uint32_t> pieces_due_;  // pieces, by rank
  std::vector<std::uint32_t> ready_;
  std::size_t next_ready_ = 0;
  std::size_t moves_left_ = 0;
  std::vector<std::pair<std::uint32_t, Piece>> early_;

  std::vector<const CollectiveSpec*> specs_;
  std::vector<const std::byte*> operands_;
};

}  // namespace coterie::detail
