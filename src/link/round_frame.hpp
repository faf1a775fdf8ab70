#pragma once

#include <array>
#include <cstring>

#include "link/frames.hpp"
#include "wire/data_codec.hpp"

namespace coterie::detail {

/// The bytes that come before the `tail` in the frame of a `Round` outside any step. A collective that is repeated
/// needs only a new number in them, both to send such a frame and to recognise one.
class RoundFrame {
 public:
  RoundFrame() = default;
  /// The round has one entry, whose tensor has one axis at most.
  explicit RoundFrame(const Round& round) {
    ByteQueue packed;
    pack(packed, Round{round.group, round.collective, round.source, round.target, round.entries, round.tail}, 0);
    const FramePrefix prefix{static_cast<std::uint32_t>(packed.size()), FramePrefix::message};
    size_ = sizeof prefix + packed.size() - round.tail.size();
    std::memcpy(bytes_.data(), &prefix, sizeof prefix);
    std::memcpy(bytes_.data() + sizeof prefix, packed.bytes().data(), size_ - sizeof prefix);
  }

  /// The lowest number that takes more bytes than `number` does, and so needs a frame of its own.
  static std::uint64_t next_longer(std::uint64_t number) noexcept {
    std::uint64_t limit = 0x80;
    while (limit <= number && limit < std::uint64_t{1} << 63U) limit <<= 7U;
    return limit;
  }

  std::span<const std::byte> with_number(std::uint64_t number) noexcept {
    std::byte* next = &bytes_[number_at];
    for (; number >= 0x80; number >>= 7U) *next++ = static_cast<std::byte>(number | 0x80U);
    *next = static_cast<std::byte>(number);
    return {bytes_.data(), size_};
  }

 private:
  /// After the message's kind, the group and the step: see data_fields.hpp.
  static constexpr std::size_t number_at = sizeof(FramePrefix) + 1 + sizeof(Round::group) + 1;

  std::array<std::byte, 64> bytes_{};
  std::size_t size_ = 0;
};

}  // namespace coterie::detail
