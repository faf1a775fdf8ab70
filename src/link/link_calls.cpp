// The control plane of a `Link`: making, serving and cancelling calls.

#include <fmt/format.h>

#include "link/link.hpp"
#include "wire/control_codec.hpp"

namespace coterie::detail {
namespace {

// A peer that makes calls faster than it reads their answers must not fill this task's memory.
constexpr std::size_t most_unanswered = 1U << 16U;
constexpr std::size_t most_unread_answer_bytes = 32U << 20U;

Error too_long(const char* what, std::size_t bytes) {
  return {Code::resource_exhausted,
          fmt::format("{} takes {} bytes, and the limit is {}", what, bytes, longest_control_message)};
}

std::size_t reply_index_of(const Request& request) {
  return std::visit([]<class Call>(const Call& /*call*/) { return Reply(typename Call::Reply{}).index(); }, request);
}

}  // namespace

Future<Reply> Link::tell(const Request& request) { return start_call(next_call_++, request); }

Async<Reply> Link::call_untyped(std::shared_ptr<Link> self, Request request) {
  const std::uint64_t call = self->next_call_++;
  const Future<Reply> reply = self->start_call(call, request);
  try {
    co_return co_await reply.get();
  } catch (...) {
    // An answer or the end of the link erases the call, so it is still pending only if the wait was cancelled.
    if (self->pending_.erase(call) != 0) self->send_control(encode_cancellation(call));
    throw;
  }
}

Future<Reply> Link::start_call(std::uint64_t call, const Request& request) {
  Future<Reply> reply;
  const std::vector<std::byte> bytes = encode_request(call, request);
  if (error_) {
    reply.promise().fail(*error_);
  } else if (bytes.size() > longest_control_message) {
    reply.promise().fail(too_long("a call", bytes.size()));
  } else {
    // Only a client makes this call, and the transfers that a client sends are its puts.
    if (std::holds_alternative<CreateContext>(request)) writer_.order_transfers();
    pending_.emplace(call, PendingCall{reply.promise(), reply_index_of(request)});
    send_control(bytes);
  }
  return reply;
}

void Link::on_control(std::span<const std::byte> bytes) {
  if (!open()) return;
  auto [call, body] = decode_control(bytes);
  if (auto* request = std::get_if<Result<Request>>(&body)) return on_request(call, std::move(*request));
  if (auto* answer = std::get_if<Result<Reply>>(&body)) return on_answer(call, std::move(*answer));
  if (const auto cancelled = serving_.find(call); cancelled != serving_.end()) cancelled->second.cancel();
}

void Link::on_answer(std::uint64_t call, Result<Reply> answer) {
  const auto pending = pending_.extract(call);
  if (!pending) return;  // the call was cancelled
  const auto& [promise, reply_index] = pending.mapped();
  if (!answer) {
    promise.fail(answer.error());
  } else if (answer->index() != reply_index) {
    promise.fail(Error(Code::unavailable, "a malformed answer: it is of the wrong type"));
  } else {
    promise.set(std::move(*answer));
  }
}

void Link::on_request(std::uint64_t call, Result<Request> request) {
  if (serving_.contains(call)) throw Error(Code::data_loss, "two calls have the same number");
  if (serving_.size() >= most_unanswered) throw Error(Code::data_loss, "the peer has too many unanswered calls");
  ++calls_served_;
  if (!request) return send_answer(call, request.error());
  if (std::holds_alternative<Ping>(*request)) return send_answer(call, Reply(Done{}));

  const auto owner = owner_;
  const bool to_owner = owner && owner->on_call;
  if (!to_owner && !service_)
    return send_answer(call, Error(Code::unavailable, "nobody takes calls on this connection"));
  Async<Reply> answer =
      to_owner ? owner->on_call(std::move(*request)) : service_(shared_from_this(), std::move(*request));
  if (!open()) return;
  serving_.try_emplace(call, executor_).first->second.spawn(serve(shared_from_this(), call, std::move(answer)));
}

Async<> Link::serve(std::shared_ptr<Link> self, std::uint64_t call, Async<Reply> answer) {
  if (!self->open()) co_return;
  std::optional<Result<Reply>> result;
  try {
    Reply reply = co_await std::move(answer);
    result.emplace(std::move(reply));
  } catch (...) {
    result.emplace(to_error(std::current_exception()));
  }
  if (self->serving_.erase(call) != 0) self->send_answer(call, *result);
}

void Link::send_answer(std::uint64_t call, const Result<Reply>& answer) {
  std::vector<std::byte> bytes = encode_answer(call, answer);
  if (bytes.size() > longest_control_message) bytes = encode_answer(call, too_long("an answer", bytes.size()));
  unread_answer_bytes_ = unread_answer_bytes() + bytes.size();
  if (unread_answer_bytes_ <= most_unread_answer_bytes) return send_control(bytes);
  fail(Error(Code::unavailable, "the link was dropped: the peer does not read the answers to its calls"));
}

void Link::send_control(std::span<const std::byte> bytes) {
  if (!writing_ended_) writer_.add_control(bytes);
  flush();
}

void Link::end_calls(const Error& error) {
  for (const auto& [call, pending] : std::exchange(pending_, {})) pending.promise.fail(error);
  serving_.clear();  // destroying a scope cancels its coroutine
}

}  // namespace coterie::detail
