#pragma once

// Framing, without I/O. A frame is a 32-bit length, a 32-bit tag, and that many bytes.

#include <coterie/cluster/quotas.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/byte_queue.hpp"
#include "link/loans.hpp"
#include "wire/codec.hpp"

namespace coterie::detail {

struct FramePrefix {
  static constexpr std::uint32_t ping = 0;
  static constexpr std::uint32_t control = 1;  // a piece of the RPC byte stream
  static constexpr std::uint32_t message = 2;
  static constexpr std::uint32_t brief = 3;
  static constexpr std::uint32_t first_payload = 16;  // this tag and those above it name a large tensor's chunks

  std::uint32_t length = 0;
  std::uint32_t tag = 0;
};

/// Queues frames. Headers keep their order and go first; large tensors follow in chunks, straight from their own
/// memory, and take turns, so that a small message waits for one chunk at most.
class FrameWriter {
 public:
  /// Tensors up to this size are copied in behind their header, which is cheaper than a chunk of their own.
  static constexpr std::size_t largest_inline = 4096;
  static constexpr std::size_t chunk_size = 256U << 10U;
  /// On a fast stream that no small message wants, since each write has a cost of its own.
  static constexpr std::size_t long_chunk_size = 4 * chunk_size;

  void add_ping() { add_frame(FramePrefix::ping, {}); }
  /// A ping that says that this side reads brief headers. A peer that knows of none takes it for any other.
  void add_offer_of_briefs();
  /// From now on, the messages that have a brief header are given it.
  void be_brief() noexcept { brief_ = true; }
  void add_control(std::span<const std::byte> bytes);
  /// With `loans`, a large tensor goes by reference if it can.
  void add_message(const DataMessage& message, Loans* loans = nullptr);
  /// The bytes of a tensor whose header has that tag.
  void add_chunks(Tensor tensor, std::uint32_t tag);

  bool empty() const noexcept { return writing_.empty() && queued_.empty() && tensors_.empty(); }
  /// Queued bytes of headers and of RPC.
  std::size_t header_bytes() const noexcept { return queued_.size(); }
  /// Queued bytes of large tensors.
  std::size_t tensor_bytes() const noexcept { return tensor_bytes_; }

  /// What to write next: everything that was queued during the last write, and then a chunk. Not if `empty`.
  std::array<std::span<const std::byte>, 2> next();
  void consume(std::size_t bytes);

 private:
  struct Outgoing {
    Tensor tensor;
    std::uint32_t tag = 0;
    std::size_t sent = 0;
    /// In place of a tensor: a frame that must not overtake the chunks that were queued before it.
    ByteQueue frame{};
  };

  void add_frame(std::uint32_t tag, std::span<const std::byte> bytes);

  Codec codec_;
  bool brief_ = false;
  std::vector<std::byte> header_;
  ByteQueue queued_;
  ByteQueue writing_;
  std::size_t written_ = 0;
  std::span<const std::byte> chunk_;  // of the first tensor; its prefix ends `writing_`
  std::deque<Outgoing> tensors_;
  unsigned short_chunks_ = 1;  // before the next long one
  unsigned writes_ = 0;        // that the present chunk has taken
  std::size_t tensor_bytes_ = 0;
  std::uint32_t next_tag_ = FramePrefix::first_payload;
};

/// Turns bytes into messages. A large tensor is read straight into its own memory.
class FrameReader {
 public:
  class Sink {
   public:
    virtual void on_control(std::span<const std::byte> bytes) = 0;
    virtual void on_message(DataMessage&& message) = 0;
    virtual void on_offer_of_briefs() {}
    /// The memory that a large piece belongs in, if that is known.
    virtual Tensor place_for(const Piece& /*piece*/, const Payload& /*payload*/) { return {}; }

   protected:
    ~Sink() = default;
  };

  /// Until this is called, a message with a tensor is refused.
  void allocate_from(std::shared_ptr<Allocator> allocator) noexcept { allocator_ = std::move(allocator); }
  void keep_to(const Quotas& quotas) noexcept {
    longest_frame_ = quotas.frame_bytes;
    highest_rank_ = quotas.tensor_rank;
  }
  /// Until this is called, a tensor that comes by reference is refused.
  void borrow_from(Loans& loans) noexcept { loans_ = &loans; }

  /// Where the next bytes belong. The first span is never empty.
  std::array<std::span<std::byte>, 2> room();
  /// Takes `bytes` that were put there. Throws `data_loss` if they break the protocol, and `resource_exhausted` for a
  /// frame that is too long.
  void commit(std::size_t bytes, Sink& sink);

  /// The sizes of the tensors that have begun to arrive.
  std::size_t tensor_bytes() const noexcept;

 private:
  struct Incoming {
    DataMessage message;
    std::byte* target = nullptr;  // null if there was no memory for the tensor: its bytes are then skipped
    std::size_t length = 0;
    std::size_t received = 0;
  };

  bool take_frame(Sink& sink);
  void take_message(Codec::Decoded decoded, Sink& sink);
  void check_rank(const Shape& shape) const;
  bool borrow(Payload& payload, Outcome& outcome);
  void begin_chunk(FramePrefix prefix);
  void advance_chunk(std::size_t bytes, Sink& sink);
  std::byte* chunk_target() const noexcept;

  Codec codec_;
  std::shared_ptr<Allocator> allocator_;
  Loans* loans_ = nullptr;
  std::size_t longest_frame_ = Quotas().frame_bytes;
  std::size_t highest_rank_ = Quotas().tensor_rank;
  std::vector<std::byte> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t wanted_ = 0;  // the size of the frame at `begin_`, once its prefix is known
  std::map<std::uint32_t, Incoming> incoming_;
  std::map<std::uint32_t, Incoming>::iterator current_;
  std::size_t chunk_left_ = 0;
  bool after_chunk_ = false;
};

}  // namespace coterie::detail
