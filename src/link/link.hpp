#pragma once

#include <coterie/base/async.hpp>
#include <coterie/cluster/stats.hpp>
#include <coterie/cluster/status.hpp>
#include <coterie/cluster/transport.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/latch.hpp"
#include "base/strand.hpp"
#include "link/control.hpp"
#include "link/frames.hpp"
#include "transport/transport.hpp"

namespace coterie::detail {

class LinkHold;

/// Both planes between two tasks, on one stream: they fail together, once what had arrived is delivered. It is used
/// on one strand, and calls its owner only from the loop, never from inside one of its own methods.
class Link final : public std::enable_shared_from_this<Link>, private Stream::Observer, private FrameReader::Sink {
 public:
  struct Owner {
    std::function<void(DataMessage&&)> on_message;
    /// All that had arrived has been delivered: the moment to answer in one write.
    std::function<void()> on_quiet;
    /// The link ended by the peer's doing or the network's. Nothing follows.
    std::function<void(const Error&)> on_broken;
    std::shared_ptr<Allocator> allocator;
    /// May give the memory in which a large piece belongs, of exactly the payload's dtype and length, to save a copy.
    std::function<Tensor(const Piece&, const Payload&)> place{};
    /// Takes the calls, in place of the link's `Service`.
    std::function<Async<Reply>(Request)> on_call{};
    Quotas quotas{};
  };
  /// Called as each call arrives, in order with the data messages. What it returns is awaited later.
  using Service = std::function<Async<Reply>(std::shared_ptr<Link>, Request)>;

  /// How long `close` lets the peer take to read what is left.
  static constexpr Duration linger{0.5};

  static Async<LinkHold> dial(std::string address, LinkOptions options);
  static Async<LinkHold> dial(std::unique_ptr<Stream> stream, LinkOptions options);
  static Async<LinkHold> accept(std::unique_ptr<Stream> stream, LinkOptions options, Service service);

  Link(asio::any_io_executor executor, std::unique_ptr<Stream> stream, Side side, Service service);

  /// A data message that arrives before there is an owner breaks the link.
  void own(Owner owner);
  /// Data messages are dropped from now on.
  void disown() noexcept { owner_.reset(); }
  bool ever_owned() const noexcept { return ever_owned_; }

  /// Queues the message. It goes out with the next `flush`, which follows by itself if nobody calls it.
  void send(const DataMessage& message);
  /// The same, for a caller that will call `flush`.
  void queue(const DataMessage& message);
  /// Says that this side is alive, unless bytes that will say so are waiting to go.
  void ping();
  void flush();

  /// A call on the control plane. Throws the callee's error, or the link's.
  template <class Call>
  Async<typename Call::Reply> call(Call request) {
    return typed<typename Call::Reply>(shared_from_this(), std::move(request));
  }

  /// Starts a call at once. Its answer need not be awaited.
  Future<Reply> tell(const Request& request);

  /// Disowns the link. It sends what is queued, says goodbye with `reason`, and ends within `linger`.
  void close(const Error& reason);
  /// Disowns the link and ends it now.
  void cut(const Error& reason);
  /// Waits until the stream is closed.
  Async<> ended() { return finished_.wait(); }

  bool open() const noexcept { return !error_; }
  /// Why it is not open.
  const std::optional<Error>& error() const noexcept { return error_; }
  /// Changes whenever any byte arrives.
  std::uint64_t heard() const noexcept { return heard_; }
  bool has_unsent() const noexcept { return !writer_.empty() || (loans_ && loans_->has_unconfirmed()); }
  void add_to(Stats& stats) const;
  /// With no peer or context.
  LinkStatus status() const;
  std::string peer() const { return stream_->peer(); }

 private:
  template <class T>
  static Async<T> typed(std::shared_ptr<Link> self, Request request) {
    Reply reply = co_await self->tell(request).get();
    co_return std::get<T>(std::move(reply));
  }
  static Async<> serve(std::shared_ptr<Link> self, std::uint64_t number, Async<Reply> answer);

  void act(Control::Actions actions);
  bool side_answers() const noexcept { return service_ || (owner_ && owner_->on_call); }
  void read();
  void flush_soon();

  void begin();
  void queue_notes();
  void sweep_later();
  void fail(const Error& error);
  void finish();
  std::shared_ptr<Stream::Observer> observer();

  void on_read(std::size_t bytes, std::error_code error) override;
  void on_writable() override;
  void on_control(std::span<const std::byte> bytes) override;
  void on_message(DataMessage&& message) override;
  void on_offer_of_briefs() override { writer_.be_brief(); }
  Tensor place_for(const Piece& piece, const Payload& payload) override;
  Async<Reply> take_call(Request request);

  const asio::any_io_executor executor_;
  const std::unique_ptr<Stream> stream_;
  const Service service_;
  const std::shared_ptr<Strand> strand_;
  std::optional<Loans> loans_;
  Clock::Alarm sweep_;
  std::shared_ptr<const Owner> owner_;
  Control control_;
  FrameReader reader_;
  FrameWriter writer_;
  Scope calls_;
  std::size_t unanswered_ = 0;
  std::size_t unread_answer_bytes_ = 0;

  std::optional<Error> error_;
  std::optional<Goodbye> goodbye_;  // to follow everything else that is queued
  Clock::Alarm linger_;
  Latch finished_;
  std::uint64_t heard_ = 0;
  bool ever_owned_ = false;
  bool flush_posted_ = false;
  bool flushing_ = false;
  bool blocked_ = false;
  bool writing_ended_ = false;
};

/// A link keeps itself alive while it is open. This cuts one that nobody came to own, however its holder ends.
class LinkHold {
 public:
  LinkHold() = default;
  explicit LinkHold(std::shared_ptr<Link> link) noexcept : link_(std::move(link)) {}
  LinkHold(LinkHold&&) noexcept = default;
  LinkHold& operator=(LinkHold other) noexcept {
    link_.swap(other.link_);
    return *this;
  }
  ~LinkHold() {
    if (link_ && link_->open() && !link_->ever_owned()) link_->cut(Error(Code::cancelled, "the link is not needed"));
  }

  const std::shared_ptr<Link>& link() const noexcept { return link_; }

 private:
  std::shared_ptr<Link> link_;
};

}  // namespace coterie::detail
