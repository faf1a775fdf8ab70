#pragma once

#include <cstdint>

namespace coterie::detail {

/// A frame is this prefix, and then `length` bytes.
struct FramePrefix {
  static constexpr std::uint32_t ping = 0;
  static constexpr std::uint32_t control = 1;         // one control message
  static constexpr std::uint32_t message = 2;         // a data message's header, and its tensor if that is small
  static constexpr std::uint32_t first_payload = 16;  // this tag and those above it name a large tensor's chunks

  std::uint32_t length = 0;
  std::uint32_t tag = 0;
};

}  // namespace coterie::detail
