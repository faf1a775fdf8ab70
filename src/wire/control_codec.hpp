#pragma once

// Turns control messages into Cap'n Proto messages, and back.

#include <coterie/base/result.hpp>

#include <cstddef>
#include <span>
#include <vector>

#include "wire/requests.hpp"

namespace coterie::detail {

/// The largest encoded control message. The quota `frame_bytes` does not apply to control messages.
inline constexpr std::size_t longest_control_message = 32U << 20U;

struct ControlMessage {
  /// The caller no longer waits for the answer.
  struct Cancellation {};

  /// The caller's number for the call. Each end of a link counts its own calls.
  std::uint64_t call = 0;
  /// A request is an error if it is of an unknown kind or invalid, and the callee then answers with that error.
  std::variant<Cancellation, Result<Request>, Result<Reply>> body{};
};

std::vector<std::byte> encode_request(std::uint64_t call, const Request& request);
std::vector<std::byte> encode_answer(std::uint64_t call, const Result<Reply>& answer);
std::vector<std::byte> encode_cancellation(std::uint64_t call);

/// Throws `data_loss` if the bytes are no control message. A fault inside a request or a reply fails only that call.
ControlMessage decode_control(std::span<const std::byte> bytes);

}  // namespace coterie::detail
