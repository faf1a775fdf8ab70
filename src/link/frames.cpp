#include "link/frames.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

constexpr std::size_t usual_buffer = 32U << 10U;
// Read along with the end of a chunk: enough for the small frames between two chunks, and little to copy if it turns
// out to be the next chunk's start.
constexpr std::size_t look_ahead = 512;
/// After a small frame has had to pass a tensor, this many chunks are short.
constexpr unsigned short_chunks_after_overtaking = 32;
constexpr std::size_t shortest_aligned_chunk = 16U << 10U;

constexpr std::byte reads_briefs{1};

/// Gives the place of the first `following` bytes behind it.
std::byte* append_prefix(ByteQueue& out, std::size_t length, std::uint32_t tag, std::size_t following = 0) {
  const FramePrefix prefix{static_cast<std::uint32_t>(length), tag};
  std::byte* place = out.extend(sizeof prefix + following);
  std::memcpy(place, &prefix, sizeof prefix);
  return place + sizeof prefix;
}

/// Adds a ping of such a length that a chunk would begin on a cache line of the write. The kernel copies with
/// `rep movsb`, which on AMD's processors takes four times as long if the target is only a few bytes ahead of the
/// source in its page, as it would be behind a bare prefix.
void pad_for_chunk(ByteQueue& out) {
  constexpr std::size_t line = 64;
  const std::size_t length = (line - ((out.size() + (2 * sizeof(FramePrefix))) % line)) % line;
  std::memset(append_prefix(out, length, FramePrefix::ping, length), 0, length);
}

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

void FrameWriter::add_frame(std::uint32_t tag, std::span<const std::byte> bytes) {
  append_prefix(queued_, bytes.size(), tag);
  queued_.append(bytes);
}

void FrameWriter::add_offer_of_briefs() { add_frame(FramePrefix::ping, std::span(&reads_briefs, 1)); }

void FrameWriter::add_control(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::size_t length = std::min(bytes.size(), chunk_size);
    add_frame(FramePrefix::control, bytes.first(length));
    bytes = bytes.subspan(length);
  }
}

void FrameWriter::add_chunks(Tensor tensor, std::uint32_t tag) {
  tensor_bytes_ += tensor.size_bytes();
  tensors_.push_back({std::move(tensor), tag});
}

void FrameWriter::add_message(const DataMessage& message, Loans* loans) {
  const Outcome* outcome = outcome_of(message);
  const Tensor* tensor = outcome != nullptr && !outcome->failure ? &outcome->tensor : nullptr;
  std::uint32_t tag = 0;
  std::optional<SharedRef> loan;
  if (tensor != nullptr && tensor->size_bytes() > largest_inline) {
    tag = next_tag_;
    next_tag_ = tag == std::numeric_limits<std::uint32_t>::max() ? FramePrefix::first_payload : tag + 1;
    if (loans != nullptr) loan = loans->lend(*tensor, tag);
    if (!loan) add_chunks(*tensor, tag);
  }

  const bool waits = !tensors_.empty() && std::holds_alternative<CollectiveAbort>(message);
  std::span<const std::byte> header;
  if (brief_) header = codec_.pack(message, tag, loan ? &*loan : nullptr);
  const std::uint32_t kind = header.empty() ? FramePrefix::message : FramePrefix::brief;
  if (header.empty()) {
    header_.clear();
    codec_.encode(message, tag, header_, loan ? &*loan : nullptr);
    header = header_;
  }
  const auto body = tensor != nullptr && tag == 0 ? tensor->bytes() : std::span<const std::byte>();
  const std::size_t length = header.size() + body.size();
  std::byte* place = append_prefix(waits ? tensors_.emplace_back().frame : queued_, length, kind, length);
  copy_bytes(place, header.data(), header.size());
  copy_bytes(place + header.size(), body.data(), body.size());
  if (header_.capacity() > chunk_size) header_ = std::vector<std::byte>();
}

std::array<std::span<const std::byte>, 2> FrameWriter::next() {
  if (writing_.empty()) {
    std::swap(writing_, queued_);
    for (; !tensors_.empty() && !tensors_.front().tensor; tensors_.pop_front())
      writing_.append(tensors_.front().frame.bytes());
    if (!tensors_.empty()) {
      Outgoing& turn = tensors_.front();
      if (turn.sent != 0 && !writing_.empty()) short_chunks_ = short_chunks_after_overtaking;
      const std::size_t most = short_chunks_ != 0 ? chunk_size : long_chunk_size;
      writes_ = 0;
      chunk_ = turn.tensor.bytes().subspan(turn.sent, std::min(most, turn.tensor.size_bytes() - turn.sent));
      turn.sent += chunk_.size();
      if (chunk_.size() >= shortest_aligned_chunk) pad_for_chunk(writing_);
      append_prefix(writing_, chunk_.size(), turn.tag);
    }
  }
  return {writing_.bytes().subspan(written_), chunk_};
}

void FrameWriter::consume(std::size_t bytes) {
  const std::size_t of_headers = std::min(bytes, writing_.size() - written_);
  written_ += of_headers;
  const bool had_chunk = !chunk_.empty();
  chunk_ = chunk_.subspan(bytes - of_headers);
  ++writes_;
  if (written_ < writing_.size() || !chunk_.empty()) return;

  written_ = 0;
  writing_.clear(4 * chunk_size);
  if (!had_chunk) return;
  // A stream that takes a short chunk at once, or a long one in two goes, is fast enough for long ones.
  const bool brisk = writes_ <= (short_chunks_ != 0 ? 1 : 2);
  short_chunks_ = std::max(short_chunks_ - std::min(short_chunks_, 1U), brisk ? 0U : 1U);
  Outgoing turn = std::move(tensors_.front());
  tensors_.pop_front();
  if (turn.sent < turn.tensor.size_bytes()) {
    tensors_.push_back(std::move(turn));
  } else {
    tensor_bytes_ -= turn.sent;
  }
}

std::byte* FrameReader::chunk_target() const noexcept {
  if (chunk_left_ == 0 || current_->second.target == nullptr) return nullptr;
  return current_->second.target + current_->second.received;
}

std::array<std::span<std::byte>, 2> FrameReader::room() {
  if (begin_ != 0) {
    if (begin_ != end_) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
  }
  // The buffer grows with what has really arrived, and shrinks again after a long frame.
  if (end_ == 0 && buffer_.size() != usual_buffer) std::vector<std::byte>(usual_buffer).swap(buffer_);
  if (end_ == buffer_.size()) buffer_.resize(std::min(2 * end_, wanted_));

  const std::span<std::byte> free = std::span(buffer_).subspan(end_);
  if (std::byte* target = chunk_target()) return {std::span(target, chunk_left_), free.first(look_ahead)};
  // Large tensors come in runs, and whatever of one is read along with its header has to be copied.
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
  if (prefix.tag > FramePrefix::brief) refuse_frame(fmt::format("{} is no known tag", prefix.tag));
  if (prefix.length > longest_frame_) {
    throw Error(Code::resource_exhausted,
                fmt::format("a frame claims {} bytes, and the limit is {} (the quota frame_bytes)", prefix.length,
                            longest_frame_));
  }
  wanted_ = sizeof prefix + prefix.length;
  if (end_ - begin_ < wanted_) return false;

  const auto body = std::span(buffer_).subspan(begin_ + sizeof prefix, prefix.length);
  begin_ += wanted_;
  if (prefix.tag == FramePrefix::control) sink.on_control(body);
  if (prefix.tag == FramePrefix::brief) take_message(Codec::unpack(body), sink);
  if (prefix.tag == FramePrefix::message) take_message(codec_.decode(body), sink);
  if (prefix.tag == FramePrefix::ping && !body.empty() && (body[0] & reads_briefs) == reads_briefs)
    sink.on_offer_of_briefs();
  return true;
}

void FrameReader::check_rank(const Shape& shape) const {
  if (shape.rank() <= highest_rank_) return;
  throw Error(Code::resource_exhausted,
              fmt::format("a tensor has {} axes, and the quota tensor_rank is {}", shape.rank(), highest_rank_));
}

/// False if its chunks will follow after all.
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

void FrameReader::take_message(Codec::Decoded decoded, Sink& sink) {
  if (!decoded.payload) return sink.on_message(std::move(decoded.message));

  Payload& payload = *decoded.payload;
  const bool chunked = payload.tag != 0;
  if (!allocator_) refuse_frame("a tensor came before any context");
  if (decoded.rest.size() != (chunked ? 0 : payload.length))
    refuse_frame("a tensor's length disagrees with its frame's");
  if (chunked && (payload.tag < FramePrefix::first_payload || payload.length == 0 || incoming_.contains(payload.tag))) {
    refuse_frame(fmt::format("tag {} cannot name a new tensor", payload.tag));
  }

  if (payload.loan && (!chunked || loans_ == nullptr)) refuse_frame("a tensor cannot come by reference here");

  Outcome& outcome = *outcome_of(decoded.message);
  if (payload.loan && borrow(payload, outcome)) return sink.on_message(std::move(decoded.message));
  try {
    check_rank(payload.shape);
    const auto* piece = std::get_if<Piece>(&decoded.message);
    if (chunked && piece != nullptr) outcome.tensor = sink.place_for(*piece, payload);
    if (!outcome.tensor) outcome.tensor = TensorAccess::allocate(payload.dtype, std::move(payload.shape), allocator_);
  } catch (const Error& error) {
    outcome.failure = make_failure(error);
  }
  const std::span<std::byte> target = bytes_of(outcome.tensor);
  if (!chunked) {
    copy_bytes(target.data(), decoded.rest.data(), target.size());
    return deliver(std::move(decoded.message), sink);
  }
  Incoming& incoming =
      incoming_.emplace(payload.tag, Incoming{std::move(decoded.message), target.data(), payload.length}).first->second;
  auto* value = std::get_if<Value>(&incoming.message);
  if (value == nullptr) return;
  // A value on a named channel keeps its place in the channel's order.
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
