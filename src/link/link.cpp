#include "link/link.hpp"

#include "base/scoped_flag.hpp"

namespace coterie::detail {
namespace {

/// A peer that makes calls faster than it reads their answers must not fill this task's memory.
constexpr std::size_t most_unanswered = 1U << 16U;
constexpr std::size_t most_unread_answer_bytes = 32U << 20U;
/// Written in one go before the loop's other work gets a turn.
constexpr std::size_t longest_burst = 256U << 10U;

}  // namespace

Async<LinkHold> Link::dial(std::string address, LinkOptions options) {
  const std::shared_ptr<Network> network = Network::of(co_await asio::this_coro::executor);
  const Address target = Address::parse(address);
  options.host = target.host;
  std::unique_ptr<Stream> stream = co_await network->dial(target);
  co_return co_await dial(std::move(stream), std::move(options));
}

Async<LinkHold> Link::dial(std::unique_ptr<Stream> stream, LinkOptions options) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  stream = co_await shake_hands(std::move(stream), Side::dialler, std::move(options));
  const auto link = std::make_shared<Link>(executor, std::move(stream), Side::dialler, Service());
  link->begin();
  co_return LinkHold(link);
}

Async<LinkHold> Link::accept(std::unique_ptr<Stream> stream, LinkOptions options, Service service) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  stream = co_await shake_hands(std::move(stream), Side::acceptor, std::move(options));
  const auto link = std::make_shared<Link>(executor, std::move(stream), Side::acceptor, std::move(service));
  link->begin();
  co_return LinkHold(link);
}

Link::Link(asio::any_io_executor executor, std::unique_ptr<Stream> stream, Side side, Service service)
    : executor_(std::move(executor)),
      stream_(std::move(stream)),
      service_(std::move(service)),
      strand_(std::make_shared<Strand>(executor_)),
      control_(side),
      calls_(executor_) {}

void Link::begin() {
  if (stream_->shares_memory()) {
    loans_.emplace(*stream_, [strand = strand_, weak = weak_from_this()] {
      strand->post_internal([weak] {
        if (const auto self = weak.lock()) self->flush();
      });
    });
    reader_.borrow_from(*loans_);
    if (const auto allocator = Allocator::of_this_loop()) allocator->share();
  }
  writer_.add_offer_of_briefs();
  flush_soon();
  read();
}

void Link::queue_notes() {
  if (!open()) return;
  if (std::optional<LoanNotes> notes = loans_->take_notes()) writer_.add_message(std::move(*notes));
}

void Link::sweep_later() {
  Clock& clock = strand_->clock();
  sweep_ = clock.set_alarm(executor_, later(clock.now(), Duration(1.0)), [weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self || !self->open()) return;
    self->sweep_.reset();
    if (self->loans_->sweep()) self->sweep_later();
    self->flush();
  });
}

void Link::own(Owner owner) {
  if (!open()) return;
  ever_owned_ = true;
  reader_.allocate_from(owner.allocator);
  reader_.keep_to(owner.quotas);
  if (loans_) owner.allocator->share();
  owner_ = std::make_shared<const Owner>(std::move(owner));
}

std::shared_ptr<Stream::Observer> Link::observer() {
  return {shared_from_this(), static_cast<Stream::Observer*>(this)};
}

void Link::read() {
  const auto [first, second] = reader_.room();
  stream_->read(first, second, observer());
}

void Link::on_read(std::size_t bytes, std::error_code error) {
  if (finished_.is_open()) return;
  if (bytes == 0) {
    return fail(
        Error(Code::unavailable, error ? "the connection broke: " + error.message() : "the connection was closed"));
  }
  ++heard_;
  try {
    reader_.commit(bytes, *this);
  } catch (const std::exception&) {
    const Error cause = to_error(std::current_exception());
    if (cause.code() == Code::resource_exhausted) {
      // If the stream has room, the peer learns which quota it has passed.
      queue(Goodbye{make_failure(cause)});
      flush();
    }
    return fail(Error(Code::unavailable, "the link was dropped: " + cause.message()));
  }
  if (const auto owner = owner_) owner->on_quiet();
  if (finished_.is_open()) return;
  if (loans_ && loans_->has_notes()) flush();
  read();
}

void Link::on_control(std::span<const std::byte> bytes) {
  if (open()) act(control_.receive(bytes));
}

void Link::on_message(DataMessage&& message) {
  if (const auto* goodbye = std::get_if<Goodbye>(&message)) return fail(goodbye->failure->error);
  if (const auto* notes = std::get_if<LoanNotes>(&message); notes != nullptr && loans_) {
    return loans_->on_notes(*notes, [this](Tensor tensor, std::uint32_t tag) {
      if (!writing_ended_) writer_.add_chunks(std::move(tensor), tag);
      flush_soon();
    });
  }
  if (!ever_owned_) throw Error(Code::data_loss, "a data message came before any context");
  if (const auto owner = owner_) owner->on_message(std::move(message));
}

Tensor Link::place_for(const Piece& piece, const Payload& payload) {
  const auto owner = owner_;
  return owner && owner->place ? owner->place(piece, payload) : Tensor();
}

void Link::queue(const DataMessage& message) {
  if (!open() || writing_ended_) return;
  writer_.add_message(message, loans_ ? &*loans_ : nullptr);
  if (loans_ && !sweep_ && loans_->has_unconfirmed()) sweep_later();
}

void Link::send(const DataMessage& message) {
  queue(message);
  flush_soon();
}

void Link::add_to(Stats& stats) const {
  ++stats.links;
  if (loans_) ++stats.shared_memory_links;
  stats.buffered_bytes += writer_.tensor_bytes() + reader_.tensor_bytes();
}

LinkStatus Link::status() const {
  return {.transport = loans_ ? Transport::shared_memory : Transport::tcp,
          .encrypted = stream_->encrypts(),
          .unsent_bytes = writer_.header_bytes() + writer_.tensor_bytes()};
}

void Link::ping() {
  if (!open() || !writer_.empty()) return;
  writer_.add_ping();
  flush();
}

void Link::flush_soon() {
  if (blocked_ || std::exchange(flush_posted_, true)) return;
  strand_->post_internal([self = shared_from_this()] {
    self->flush_posted_ = false;
    self->flush();
  });
}

void Link::flush() {
  // A tensor that has been written is dropped, which may run the user's code, and that may send.
  if (flushing_) return;
  const ScopedFlag flushing(flushing_);
  if (loans_ && !writing_ended_ && loans_->has_anything_to_say()) queue_notes();
  for (std::size_t burst = 0; !blocked_ && !writing_ended_;) {
    if (writer_.empty() && goodbye_) writer_.add_message(*std::exchange(goodbye_, std::nullopt));
    if (writer_.empty()) {
      writing_ended_ = !open();
      if (writing_ended_) stream_->end_writing();
      return;
    }
    if (burst >= longest_burst) return flush_soon();

    const auto [headers, chunk] = writer_.next();
    std::error_code error;
    const std::size_t written = stream_->write(headers, chunk, error);
    if (error) {
      // Reading goes on: it delivers what the peer sent before, perhaps its goodbye, and then meets the error too.
      writing_ended_ = true;
      writer_ = {};
      return;
    }
    writer_.consume(written);
    burst += written;
    blocked_ = written < headers.size() + chunk.size();
    if (blocked_) stream_->await_writable(observer());
  }
}

void Link::on_writable() {
  blocked_ = false;
  flush();
}

Future<Reply> Link::tell(const Request& request) {
  Future<Reply> reply;
  if (error_) {
    reply.promise().fail(*error_);
  } else {
    act(control_.call(request, reply.promise()));
  }
  return reply;
}

void Link::act(Control::Actions actions) {
  unanswered_ += actions.calls.size();
  unread_answer_bytes_ =
      (side_answers() && writer_.header_bytes() != 0 ? unread_answer_bytes_ : 0) + actions.bytes.size();
  if (actions.broken || unanswered_ > most_unanswered || unread_answer_bytes_ > most_unread_answer_bytes) {
    asio::post(executor_, [self = shared_from_this()] {
      if (self->open()) self->fail(Error(Code::unavailable, "the link was dropped: the peer broke the RPC protocol"));
    });
    return;
  }
  if (!writing_ended_) writer_.add_control(actions.bytes);
  flush();
  for (Control::Incoming& call : actions.calls) {
    calls_.spawn(serve(shared_from_this(), call.number, take_call(std::move(call.request))));
  }
}

Async<Reply> Link::take_call(Request request) {
  if (const auto owner = owner_; owner && owner->on_call) return owner->on_call(std::move(request));
  if (service_) return service_(shared_from_this(), std::move(request));
  const Future<Reply> refusal;
  refusal.promise().fail(Error(Code::unavailable, "nobody takes calls on this connection"));
  return refusal.get();
}

Async<> Link::serve(std::shared_ptr<Link> self, std::uint64_t number, Async<Reply> answer) {
  if (!self->open()) co_return;
  Result<Reply> reply = co_await attempt(std::move(answer));
  --self->unanswered_;
  if (self->open()) self->act(self->control_.answer(number, std::move(reply)));
}

void Link::close(const Error& reason) {
  if (!open()) return;
  if (loans_ && !writing_ended_) queue_notes();
  error_ = reason;
  owner_.reset();
  control_.fail(reason);
  goodbye_ = Goodbye{make_failure(reason)};
  // Closing a socket with unread input resets it and drops its unsent output, so reading goes on until the peer ends.
  Clock& clock = Loop::of(executor_)->clock();
  linger_ = clock.set_alarm(executor_, later(clock.now(), linger), [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->finish();
  });
  flush();
}

void Link::cut(const Error& reason) {
  owner_.reset();
  fail(reason);
}

void Link::fail(const Error& error) {
  if (open()) {
    error_ = error;
    control_.fail(error);
  }
  finish();
  if (const auto owner = std::exchange(owner_, nullptr)) owner->on_broken(error);
}

void Link::finish() {
  if (finished_.is_open()) return;
  finished_.open();
  writing_ended_ = true;
  stream_->close();
  writer_ = {};
  linger_.reset();
  sweep_.reset();
  if (loans_) loans_->end();
  calls_.cancel();
}

}  // namespace coterie::detail
