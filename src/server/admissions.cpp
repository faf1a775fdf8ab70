#include "server/admissions.hpp"

#include <fmt/format.h>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

Admissions::Refusal refusal_for(const Error& cause) {
  using Refusal = Admissions::Refusal;
  if (cause.code() == Code::unauthenticated) return Refusal::unauthenticated;
  if (cause.code() == Code::deadline_exceeded) return Refusal::timeout;
  // The code does not tell a stream that ended from one that held junk.
  const bool ended = cause.code() == Code::unavailable && cause.message().starts_with("the connection ");
  return ended ? Refusal::hangup : Refusal::protocol;
}

}  // namespace

void LineBudget::spend(const LogSink& sink, Instant now, LogLevel level, std::string line) {
  if (now >= renewal_) {
    renewal_ = later(now, period);
    left_ = lines_;
  }
  if (left_ == 0) {
    ++skipped_;
    return;
  }
  --left_;
  if (skipped_ != 0) line += fmt::format(" [after {} such lines that were left out]", std::exchange(skipped_, 0));
  log(sink, level, line);
}

class Admissions::Stranger {
 public:
  Stranger(Admissions& admissions, const asio::any_io_executor& executor)
      : scope(executor), admissions_(admissions), number_(admissions.arrived_++) {
    admissions_.strangers_.emplace(number_, this);
  }
  Stranger(const Stranger&) = delete;
  Stranger& operator=(const Stranger&) = delete;
  ~Stranger() { admissions_.strangers_.erase(number_); }

  Scope scope;
  std::string why_dropped;

 private:
  Admissions& admissions_;
  const std::uint64_t number_;
};

Async<LinkHold> Admissions::admit(std::string peer, Async<LinkHold> handshake) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  if (strangers_.size() >= most_strangers_) {
    drop_oldest(
        fmt::format("too many have yet to finish their handshake (the quota strangers is {})", most_strangers_));
  }
  Stranger stranger(*this, executor);
  const ResultSlot<LinkHold> accepted = make_result_slot<LinkHold>();
  stranger.scope.spawn(store_result(within(handshake_timeout, std::move(handshake)), accepted));
  const Result<> ended = co_await attempt(stranger.scope.join());
  if (accepted->has_value()) co_return take_result<LinkHold>(accepted);
  if (!ended) {
    refuse(peer, ended.error());
  } else {
    ++refused_[static_cast<std::size_t>(Refusal::strangers)];
    quota_lines_.spend(log_, clock_.now(), LogLevel::warning,
                       fmt::format("dropped a connection from {}: {}", peer, stranger.why_dropped));
  }
  co_return LinkHold();
}

void Admissions::make_room() {
  for (const std::size_t half = strangers_.size() / 2; strangers_.size() > half;) {
    drop_oldest("it had yet to finish its handshake, and no more can be accepted (see the quota strangers)");
  }
}

void Admissions::drop_oldest(std::string why) {
  Stranger& oldest = *strangers_.extract(strangers_.begin()).mapped();
  oldest.why_dropped = std::move(why);
  oldest.scope.cancel();
}

void Admissions::refuse(const std::string& peer, const Error& cause) {
  const Refusal refusal = refusal_for(cause);
  ++refused_[static_cast<std::size_t>(refusal)];
  // A health check hangs up, and so does whoever gave up on this task while it was stopped.
  const bool harmless = refusal == Refusal::hangup;
  (harmless ? hangup_lines_ : fault_lines_)
      .spend(log_, clock_.now(), harmless ? LogLevel::debug : LogLevel::warning,
             fmt::format("dropped a connection from {}: {}", peer, plain_text(cause.message())));
}

}  // namespace coterie::detail
