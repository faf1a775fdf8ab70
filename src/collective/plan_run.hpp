#pragma once

#include <memory>
#include <set>
#include <vector>

#include "collective/plan.hpp"

namespace coterie::detail {

/// Makes the moves of a `Plan` on one member, without I/O. An `Error` from any method means that it cannot go on.
class PlanRun {
 public:
  /// No method may call back.
  class Sink {
   public:
    /// `tensor` is empty for a signal.
    virtual void send_piece(std::uint32_t target, std::uint32_t tag, Tensor tensor) = 0;
    /// A guard that holds `buffer`, and whose destruction leads to a later `on_send_ended(move)`.
    virtual std::shared_ptr<void> guard_send(std::uint32_t move, Buffer buffer) = 0;
    /// A piece is to come from `rank`, so its loss must be noticed.
    virtual void expect(std::uint32_t rank) = 0;

   protected:
    ~Sink() = default;
  };

  /// What the moves read and write. The two buffers may be `leased`.
  struct Memory {
    DType dtype = DType::f32;
    Buffer input{};
    Buffer output{};
    /// By rank. A list collective has `outputs` in place of `output`, and `all_to_all_list` has `inputs` too.
    std::vector<Tensor> inputs{};
    std::vector<Tensor> outputs{};
  };

  PlanRun(const Topology& topology, const std::shared_ptr<Allocator>& allocator, Combine combine, Sink& sink)
      : topology_(topology), allocator_(allocator), combine_(combine), sink_(sink) {}
  /// Drops the plan and every tensor.
  void reset() noexcept {
    if (plan_ || memory.input || memory.output || !early_.empty() || !memory.inputs.empty()) drop_all();
  }

  /// Makes the `early` moves. `memory` must be set.
  void begin(std::shared_ptr<const Plan> plan, Reduce reduce);
  /// Lets the other moves go, once the members have agreed.
  void admit();
  /// It may come at any time. Returns false if the plan has no place for it.
  bool on_piece(std::uint32_t from, std::uint32_t tag, Tensor tensor);
  /// Takes the pieces that came before `admit`. Returns the sender of one that the plan has no place for, or `none`.
  std::uint32_t take_early_pieces();
  void on_send_ended(std::uint32_t move) { complete(move); }
  /// See `Link::Owner::place`.
  Tensor place_for(std::uint32_t from, std::uint32_t tag, DType dtype, std::size_t length) const;
  /// Performs the moves that are ready, until about `budget` bytes have been processed.
  void work(std::size_t budget);

  bool begun() const noexcept { return plan_ != nullptr; }
  bool has_work() const noexcept { return next_ready_ < ready_.size(); }
  bool done() const noexcept { return moves_left_ == 0; }
  /// Whether a piece is still due from `rank`.
  bool needs(std::uint32_t rank) const noexcept { return admitted_ && pieces_due_[rank] != 0; }
  /// Adds the ranks that this one sends to.
  void add_targets(std::set<std::uint32_t>& ranks) const;
  std::size_t held_bytes() const noexcept;

  Memory memory;

 private:
  struct Slot {
    Buffer piece;
    bool arrived = false;
  };
  struct EarlyPiece {
    std::uint32_t from = 0;
    std::uint32_t tag = 0;
    Tensor tensor;
  };

  void drop_all() noexcept;
  const Buffer& input_for(std::uint32_t target) const;
  const Buffer& output_from(std::uint32_t source) const;
  DType dtype_from(const Plan::Source& source) const noexcept;
  void supply(std::uint32_t move);
  void send(std::uint32_t move, DType dtype, const Buffer& whole, Share run);
  void perform(std::uint32_t move);
  void fold(const Plan::Move& move, std::byte* out);
  void pass(std::uint32_t place);
  void complete(std::uint32_t move);

  const Topology& topology_;
  const std::shared_ptr<Allocator>& allocator_;
  const Combine combine_;
  Sink& sink_;

  std::shared_ptr<const Plan> plan_;
  Reduce reduce_ = Reduce::sum;
  bool admitted_ = false;
  /// By move: the pieces, the earlier move and the admission that it still waits for.
  std::vector<std::uint32_t> lacking_;
  std::vector<Slot> slots_;                // by `Plan::sources`
  std::vector<std::uint32_t> pieces_due_;  // by rank
  std::vector<std::uint32_t> ready_;
  std::size_t next_ready_ = 0;
  std::size_t moves_left_ = 0;
  std::vector<EarlyPiece> early_;
  std::vector<const std::byte*> operands_;
};

}  // namespace coterie::detail
