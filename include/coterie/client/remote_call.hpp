#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// A call of a procedure on the client's side, with its types erased.

#include <coterie/base/promise.hpp>
#include <coterie/client/handle.hpp>
#include <coterie/cluster/device_name.hpp>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace coterie {

/// For one call of a procedure.
struct CallOptions {
  /// After this long, counted from the call, its wait throws `deadline_exceeded` and its kernel is asked to stop. The
  /// kernel reads it as `Call::time_left`. Zero means never.
  Duration timeout{};
};

namespace detail {

class CallListener;

/// A million of these may be queued, so what few calls need is in `Extras`. From its issue on, only the context's
/// strand touches it, until it has ended; but for `PendingCall`, which is the caller's side.
struct RemoteCall {
  struct Extras {
    std::vector<Handle> handles;
    /// Set once it has ended, and has let go of `handles`.
    bool had_handles = false;
    Duration timeout{};
    Instant deadline;
    Clock::Alarm alarm;
    /// The tasks that were lost with it, and whether it was the pool's only call on the last of them.
    std::vector<DeviceName> lost_with;
    bool lost_alone = false;
    std::optional<Error> error;
    /// For a caller that does not wait as a coroutine. It is called once the call has ended, and must not block.
    std::function<void()> on_end;
    /// See `Failure::origin`; zero if `Context::sync` does not know of the error.
    std::uint64_t origin = 0;
  };
  enum class Stage : std::uint8_t { open, awaited, ended };

  Extras& extras() { return *(rare ? rare : rare = std::make_unique<Extras>()); }
  std::span<const Handle> handles() const noexcept { return rare ? rare->handles : std::span<const Handle>(); }
  bool has_ended() const noexcept { return stage.load(std::memory_order_acquire) == Stage::ended; }
  /// The first of these two counts.
  void succeed(Buffer result);
  void fail(const Error& error, std::uint64_t origin = 0);

  std::string procedure;
  /// It is never destroyed. An empty one fits any procedure.
  const std::string* signature = nullptr;
  /// The encoded arguments, and then the encoded result.
  Buffer payload;
  std::unique_ptr<Extras> rare;
  /// Null unless the call is a pool's.
  std::shared_ptr<CallListener> listener;
  std::uint64_t id = 0;
  /// Names the attempt that is under way; zero if none is.
  std::uint64_t ticket = 0;
  std::uint32_t attempt = 1;
  std::atomic<Stage> stage{Stage::open};
  /// Written before `stage` becomes `awaited`.
  Promise<> waiter;
};

using CallPtr = std::shared_ptr<RemoteCall>;

/// `arguments` must be an encoded value.
CallPtr make_call(std::string_view procedure, const std::string& signature, const Tensor& arguments,
                  std::vector<Handle> handles);
/// The tensor of a `RemoteCall::payload`.
Tensor as_encoded(Buffer payload);

/// A pool, as its context sees it. All methods are called on the context's strand.
class CallListener {
 public:
  /// Why a worker's unanswered calls will get no answer.
  enum class Departure : std::uint8_t {
    lost,
    removed,  ///< The client has removed or replaced it.
    drained,  ///< None of those calls has started.
  };

  /// The worker has ended `call`, or else declined it. It comes before the call's own `succeed` or `fail`.
  virtual void on_answer(std::uint32_t worker, const CallPtr& call, bool declined, Duration ran) = 0;
  /// The call has ended for its caller, in whatever way. It comes once for each call.
  virtual void on_ended(const RemoteCall& call) = 0;
  /// `on_workers_changed` follows.
  virtual void on_departure(std::uint32_t worker, Departure departure, const Error& error) = 0;
  virtual void on_workers_changed() = 0;
  virtual void on_closed(const Error& reason) = 0;

 protected:
  ~CallListener() = default;
};

/// What calls and pools need of their context. It may outlive the context's loop.
class CallPort : public std::enable_shared_from_this<CallPort> {
 public:
  struct Worker {
    /// A task that is replaced gets another number.
    std::uint32_t number = 0;
    DeviceName task;
    std::size_t threads = 1;
  };

  virtual ~CallPort() = default;

  // For any thread.

  /// Gives the call its id and its deadline. Throws if it cannot be issued in this context.
  virtual void prepare(RemoteCall& call, const CallOptions& options) = 0;
  /// Has the call fail at its deadline, if it has one. It follows the call's issue.
  virtual void watch_deadline(const CallPtr& call) = 0;
  virtual void cancel(CallPtr call) = 0;
  /// Keeps `Context::sync` from throwing that failure.
  virtual void mark_seen(std::uint64_t origin) = 0;
  /// With `reconnect`, the context takes back lost tasks that match `tasks`. Throws if the context is closed.
  virtual void subscribe(std::weak_ptr<CallListener> listener, const DeviceName& tasks, bool reconnect) = 0;
  /// Runs `task` on the strand, unless the loop ends first.
  virtual void post(std::function<void()> task) = 0;
  virtual bool on_strand() const noexcept = 0;

  // For the strand.

  /// The tasks that match, and are neither lost nor draining.
  virtual std::vector<Worker> workers(const DeviceName& tasks) const = 0;
  virtual std::uint32_t holder_of(const Handle& handle) const = 0;
  /// Issues an attempt. It calls no listener, and throws if the worker has no such procedure.
  virtual void start(std::uint32_t worker, const CallPtr& call) = 0;
  /// Sends what has been started without waiting for the loop's next turn, if that is worth it.
  virtual void send_early() = 0;
  /// Asks the worker to decline the call, if it has not started it.
  virtual void recall(const RemoteCall& call) = 0;
  virtual Instant now() const = 0;
  virtual Clock::Alarm set_alarm(Instant when, std::function<void()> ring) = 0;
};

/// The caller's end of a call, which keeps its context open. Dropping it cancels the call only if a wait has begun.
class PendingCall {
 public:
  PendingCall(CallPtr call, std::shared_ptr<CallPort> port) noexcept : call_(std::move(call)), port_(std::move(port)) {}
  PendingCall(PendingCall&&) noexcept = default;
  PendingCall& operator=(PendingCall&&) = delete;
  ~PendingCall();

  /// Begins the wait. Unless it returns true, await `wait`.
  bool ready() noexcept {
    wanted_ = true;
    return call_->has_ended();
  }
  Async<> wait();
  /// The encoded result, once. Throws the call's error.
  Tensor take();
  void cancel();

 private:
  CallPtr call_;
  std::shared_ptr<CallPort> port_;
  bool wanted_ = false;
};

}  // namespace detail
}  // namespace coterie
