#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "wire/messages.hpp"

namespace coterie::detail {

/// Where a tensor lies that crosses by reference.
struct SharedRef {
  std::uint64_t region = 0;
  /// Not zero the first time, when the region's descriptor goes with it.
  std::uint64_t region_length = 0;
  std::uint64_t offset = 0;
  /// In place of a region: the tag under which the receiver itself lent the bytes.
  std::uint32_t echo_of = 0;
};

/// The tensor that follows a `Value`'s header. The decoder has checked that its length is what its shape needs.
struct Payload {
  DType dtype = DType::f32;
  Shape shape{};
  std::size_t length = 0;
  /// Names the chunks that carry it; zero if it follows in the header's own frame.
  std::uint32_t tag = 0;
  /// If set, no chunks follow unless they are asked for.
  std::optional<SharedRef> loan{};
};

/// Turns messages into headers, Cap'n Proto's or brief ones, and back. Tensor bytes do not pass through it.
class Codec {
 public:
  struct Decoded {
    DataMessage message;
    std::optional<Payload> payload{};
    /// What follows the header in its frame.
    std::span<const std::byte> rest{};
  };

  /// Appends the header of `message` to `out`. `tag` and `loan` are for the `Payload`, if it has one.
  void encode(const DataMessage& message, std::uint32_t tag, std::vector<std::byte>& out,
              const SharedRef* loan = nullptr);
  /// Throws `data_loss` for anything malformed.
  Decoded decode(std::span<const std::byte> frame);

  /// The brief header of `message`, valid until the next call; empty if it has none.
  std::span<const std::byte> pack(const DataMessage& message, std::uint32_t tag, const SharedRef* loan = nullptr);
  /// Throws `data_loss` for anything malformed.
  static Decoded unpack(std::span<const std::byte> frame);

 private:
  std::vector<std::uint64_t> building_;  // all zeros between calls
  std::vector<std::uint64_t> aligned_;
  std::vector<std::byte> packed_;
};

}  // namespace coterie::detail
