#include "link/frame_reader.hpp"

#include <algorithm>
#include <cstring>

#include <fmt/format.h>

#include "wire/control_codec.hpp"

namespace coterie::detail {
namespace {

constexpr std::size_t usual_buffer = 32U << 10U;
/// The bytes to read past the end of a chunk: enough for the small frames between two chunks, and little to copy if
/// they are the start of the next chunk.
constexpr std::size_t look_ahead = 512;

[[noreturn]] void refuse_frame(const std::string& what) { throw Error(Code::data_loss, "a malformed frame: " + what); }

std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {TensorAccess::buffer(tensor).data(), tensor.size_bytes()};
}

void deliver(DataMessage&& message, FrameReader::Sink& sink) {
  const Tensor& tensor = outcome_of(message)->tensor;
  if (tensor.dtype() == DType::boolean) normalise_booleans(bytes_of(tensor));
  sink.on_message(std::move(message));
}

}  // namespace

std::byte* FrameReader::chunk_target() const noexcept {
  if (chunk_left_ == 0 || current_->second.target == nullptr) return nullptr;
  return current_->second.target + current_->second.received;
}

std::array<std::span<std::byte>, 2> FrameReader::room() {
  if (begin_ != 0) {
    if (begin_ != end_) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
  }
  // The buffer grows only as bytes arrive, so a false length allocates nothing. It shrinks again after a long frame.
  if (end_ == 0 && buffer_.size() != usual_buffer) std::vector<std::byte>(usual_buffer).swap(buffer_);
  if (end_ == buffer_.size()) buffer_.resize(std::min(2 * end_, wanted_));

  const std::span<std::byte> free = std::span(buffer_).subspan(end_);
  if (std::byte* target = chunk_target()) return {std::span(target, chunk_left_), free.first(look_ahead)};
  // Another large tensor often follows a chunk, and any of its bytes that land in `buffer_` must be copied, so read
  // few.
  return {after_chunk_ && end_ == 0 ? free.first(look_ahead) : free, {}};
}

void FrameReader::commit(std::size_t bytes, Sink& sink) {
  const std::size_t direct = chunk_target() != nullptr ? std::min(bytes, chunk_left_) : 0;
  after_chunk_ = direct != 0;
  end_ += bytes - direct;
  if (direct != 0) advance_chunk(direct, sink);

  while (begin_ < end_) {
    if (chunk_left_ != 0) {
      const std::size_t buffered = std::min(chunk_left_, end_ - begin_);
      if (std::byte* target = chunk_target()) std::memcpy(target, &buffer_[begin_], buffered);
      begin_ += buffered;
      advance_chunk(buffered, sink);
    } else if (!take_frame(sink)) {
      return;
    }
  }
}

bool FrameReader::take_frame(Sink& sink) {
  FramePrefix prefix;
  if (end_ - begin_ < sizeof prefix) return false;
  std::memcpy(&prefix, &buffer_[begin_], sizeof prefix);
  if (prefix.tag >= FramePrefix::first_payload) {
    begin_ += sizeof prefix;
    begin_chunk(prefix);
    return true;
  }
  if (prefix.tag > FramePrefix::message) refuse_frame(fmt::format("{} is no known tag", prefix.tag));
  if (prefix.tag == FramePrefix::control) {
    if (prefix.length > longest_control_message) {
      refuse_frame(fmt::format("a control message claims {} bytes, and the limit is {}", prefix.length,
                               longest_control_message));
    }
  } else if (prefix.length > longest_frame_) {
    throw Error(Code::resource_exhausted,
                fmt::format("a frame claims {} bytes, and the limit is {} (the quota frame_bytes)", prefix.length,
                            longest_frame_));
  }
  wanted_ = sizeof prefix + prefix.length;
  if (end_ - begin_ < wanted_) return false;

  const auto body = std::span(buffer_).subspan(begin_ + sizeof prefix, prefix.length);
  begin_ += wanted_;
  if (prefix.tag == FramePrefix::control) sink.on_control(body);
  if (prefix.tag == FramePrefix::message) take_message(unpack(body), sink);
  return true;
}

void FrameReader::check_rank(const Shape& shape) const {
  if (shape.rank() <= highest_rank_) return;
  throw Error(Code::resource_exhausted,
              fmt::format("a tensor has {} axes, and the quota tensor_rank is {}", shape.rank(), highest_rank_));
}

/// Returns false if the loan cannot be mapped, in which case the tensor follows in chunks.
bool FrameReader::borrow(Payload& payload, Outcome& outcome) {
  try {
    Buffer buffer = loans_->borrow(payload, allocator_);
    if (!buffer) return false;
    check_rank(payload.shape);
    outcome.tensor = TensorAccess::wrap(payload.dtype, std::move(payload.shape), std::move(buffer));
  } catch (const Error& error) {
    if (error.code() != Code::resource_exhausted) throw;
    outcome.failure = make_failure(error);
  }
  return true;
}

void FrameReader::take_message(Unpacked unpacked, Sink& sink) {
  if (!unpacked.payload) return sink.on_message(std::move(unpacked.message));

  Payload& payload = *unpacked.payload;
  const bool chunked = payload.tag != 0;
  if (!allocator_) refuse_frame("a tensor came before any context");
  if (unpacked.rest.size() != (chunked ? 0 : payload.length))
    refuse_frame("a tensor's length disagrees with its frame's");
  if (chunked && (payload.tag < FramePrefix::first_payload || payload.length == 0 || incoming_.contains(payload.tag))) {
    refuse_frame(fmt::format("tag {} cannot name a new tensor", payload.tag));
  }

  if (payload.loan && (!chunked || loans_ == nullptr)) refuse_frame("a tensor cannot come by reference here");

  Outcome& outcome = *outcome_of(unpacked.message);
  if (payload.loan && borrow(payload, outcome)) return sink.on_message(std::move(unpacked.message));
  try {
    check_rank(payload.shape);
    const auto* piece = std::get_if<Piece>(&unpacked.message);
    if (chunked && piece != nullptr) outcome.tensor = sink.place_for(*piece, payload);
    if (!outcome.tensor) outcome.tensor = TensorAccess::allocate(payload.dtype, std::move(payload.shape), allocator_);
  } catch (const Error& error) {
    outcome.failure = make_failure(error);
  }
  const std::span<std::byte> target = bytes_of(outcome.tensor);
  if (!chunked) {
    copy_bytes(target.data(), unpacked.rest.data(), target.size());
    return deliver(std::move(unpacked.message), sink);
  }
  Incoming& incoming =
      incoming_.emplace(payload.tag, Incoming{std::move(unpacked.message), target.data(), payload.length})
          .first->second;
  auto* value = std::get_if<Value>(&incoming.message);
  if (value == nullptr) return;
  // Announce a value of a named channel now, so that smaller values behind it do not overtake it.
  if (std::exchange(value->stage, Value::Stage::filled) == Value::Stage::whole && value->transfer == 0) {
    sink.on_message(Value{.stage = Value::Stage::announced, .serial = value->serial, .channel = value->channel});
  }
}

void FrameReader::begin_chunk(FramePrefix prefix) {
  current_ = incoming_.find(prefix.tag);
  if (current_ == incoming_.end()) refuse_frame(fmt::format("tag {} names no tensor", prefix.tag));
  if (prefix.length > current_->second.length - current_->second.received) refuse_frame("a chunk overruns its tensor");
  chunk_left_ = prefix.length;
}

void FrameReader::advance_chunk(std::size_t bytes, Sink& sink) {
  chunk_left_ -= bytes;
  Incoming& incoming = current_->second;
  incoming.received += bytes;
  if (incoming.received < incoming.length) return;
  DataMessage message = std::move(incoming.message);
  incoming_.erase(current_);
  deliver(std::move(message), sink);
}

std::size_t FrameReader::tensor_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const auto& [tag, incoming] : incoming_) bytes += detail::tensor_bytes(incoming.message);
  return bytes;
}

}  // namespace coterie::detail
