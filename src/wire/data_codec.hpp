#pragma once

// Turns data messages into packed headers, and back. Tensor bytes do not pass through here.

#include <cstddef>
#include <optional>
#include <span>

#include "base/byte_queue.hpp"
#include "wire/messages.hpp"

namespace coterie::detail {

/// The place in shared memory of a tensor that is sent by reference.
struct SharedRef {
  std::uint64_t region = 0;
  /// Set only in a region's first `SharedRef`, which is sent together with the region's descriptor.
  std::uint64_t region_length = 0;
  std::uint64_t offset = 0;
  /// If not zero, the bytes are the receiver's own, which it lent under this tag, and `region` is unused.
  std::uint32_t echo_of = 0;
};

/// Describes the tensor of a message, whose bytes follow the header.
struct Payload {
  DType dtype = DType::f32;
  Shape shape{};
  /// In bytes, computed from `dtype` and `shape`.
  std::size_t length = 0;
  /// The tag of the chunks that carry the bytes; zero if they follow in the header's own frame.
  std::uint32_t tag = 0;
  /// If set, no chunks follow unless the receiver asks for them.
  std::optional<SharedRef> loan{};
  /// If not zero, the tensor is a bundle of so many `Attachment`s, and the fields above are unused.
  std::size_t attachments = 0;
};

struct Unpacked {
  DataMessage message;
  std::optional<Payload> payload{};
  /// The bytes that follow the header in its frame.
  std::span<const std::byte> rest{};
};

/// Appends the header of `message` to `out`. `tag` and `loan` go into its `Payload`, if it has a tensor.
void pack(ByteQueue& out, const DataMessage& message, std::uint32_t tag, const SharedRef* loan = nullptr);
/// Throws `data_loss` if the header is malformed.
Unpacked unpack(std::span<const std::byte> frame);

// For a `Round`'s entries. The reader throws as `unpack` does.
void pack(ByteQueue& out, const CollectiveSpec& spec);
CollectiveSpec unpack_spec(std::span<const std::byte> bytes);

}  // namespace coterie::detail
