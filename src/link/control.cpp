#include "link/control.hpp"

#include <map>
#include <optional>

#include "link/kj_pipe.hpp"
#include "wire/control_codec.hpp"
#include "wire/monitoring_codec.hpp"
#include "wire/peer_codec.hpp"

#include <capnp/rpc-twoparty.h>

namespace coterie::detail {
namespace {

/// The calls that this side has been given and has not answered.
struct Calls {
  std::vector<Control::Incoming> fresh;
  std::map<std::uint64_t, kj::Own<kj::PromiseFulfiller<Result<Reply>>>> open;
  std::uint64_t next = 0;
  /// The other side, once a greeting has named it.
  wire::Peer::Client peer = nullptr;

  /// Hands the call out as plain data, and fills in its results when the answer comes back.
  template <class Context, class Finish>
  kj::Promise<void> serve(Context context, Finish finish) {
    using Call = decltype(read(context.getParams()));
    try {
      fresh.push_back({next, read(context.getParams())});
    } catch (const Error& error) {
      write_error(context.getResults().initError(), error);
      return kj::READY_NOW;
    }
    auto answer = kj::newPromiseAndFulfiller<Result<Reply>>();
    open.emplace(next++, kj::mv(answer.fulfiller));
    return answer.promise.then([context, finish](Result<Reply>&& reply) mutable {
      if (!reply) return write_error(context.getResults().initError(), reply.error());
      if constexpr (!std::is_same_v<typename Call::Reply, Done>) {
        write(context.getResults(), std::get<typename Call::Reply>(*reply));
      }
      finish(context.getResults());
    });
  }
  template <class Context>
  kj::Promise<void> serve(Context context) {
    return serve(context, [](auto) {});
  }
};

class LeaseServer final : public wire::Lease::Server {
 public:
  explicit LeaseServer(Calls& calls) : calls_(calls) {}

 private:
  kj::Promise<void> keepAlive(KeepAliveContext context) override { return calls_.serve(context); }
  kj::Promise<void> update(UpdateContext context) override { return calls_.serve(context); }
  kj::Promise<void> stats(StatsContext context) override { return calls_.serve(context); }
  kj::Promise<void> close(CloseContext context) override { return calls_.serve(context); }
  kj::Promise<void> trace(TraceContext context) override { return calls_.serve(context); }

  Calls& calls_;
};

class PeerServer final : public wire::Peer::Server {
 public:
  explicit PeerServer(Calls& calls) : calls_(calls) {}

 private:
  kj::Promise<void> enrol(EnrolContext context) override { return calls_.serve(context); }
  kj::Promise<void> getStepIds(GetStepIdsContext context) override { return calls_.serve(context); }
  kj::Promise<void> awaitLineup(AwaitLineupContext context) override { return calls_.serve(context); }
  kj::Promise<void> withdraw(WithdrawContext context) override { return calls_.serve(context); }

  Calls& calls_;
};

class WorkerServer final : public wire::Worker::Server {
 public:
  explicit WorkerServer(Calls& calls) : calls_(calls) {}

 private:
  kj::Promise<void> createContext(CreateContextContext context) override {
    return calls_.serve(context, [&calls = calls_](auto results) { results.setLease(kj::heap<LeaseServer>(calls)); });
  }
  kj::Promise<void> attach(AttachContext context) override { return calls_.serve(context); }
  kj::Promise<void> explain(ExplainContext context) override { return calls_.serve(context); }
  kj::Promise<void> status(StatusContext context) override { return calls_.serve(context); }
  kj::Promise<void> greet(GreetContext context) override {
    calls_.peer = context.getParams().getCaller();
    return calls_.serve(context, [&calls = calls_](auto results) { results.setCallee(kj::heap<PeerServer>(calls)); });
  }

  Calls& calls_;
};

capnp::ReaderOptions reader_options() {
  capnp::ReaderOptions options;
  options.traversalLimitInWords = (32U << 20U) / sizeof(capnp::word);
  return options;
}

/// Everything that belongs to KJ.
class Connection final : private kj::TaskSet::ErrorHandler {
 public:
  explicit Connection(Side side)
      : network_(pipe, side == Side::dialler ? capnp::rpc::twoparty::Side::CLIENT : capnp::rpc::twoparty::Side::SERVER,
                 reader_options()),
        system_(side == Side::dialler ? capnp::makeRpcClient(network_)
                                      : capnp::makeRpcServer(network_, kj::heap<WorkerServer>(calls))) {
    if (side == Side::acceptor) return;
    capnp::MallocMessageBuilder message(4);
    auto server = message.initRoot<capnp::rpc::twoparty::VatId>();
    server.setSide(capnp::rpc::twoparty::Side::SERVER);
    worker_ = system_.bootstrap(server).castAs<wire::Worker>();
  }

  void send(const CreateContext& call, std::uint64_t number) {
    auto request = worker_.createContextRequest();
    write(request, call);
    auto response = request.send();
    lease_ = response.getLease();
    await<CreateContext>(kj::mv(response), number);
  }
  void send(const Attach& call, std::uint64_t number) { fill_and_send(worker_.attachRequest(), call, number); }
  void send(const Explain& call, std::uint64_t number) { fill_and_send(worker_.explainRequest(), call, number); }
  void send(GetStatus call, std::uint64_t number) { fill_and_send(worker_.statusRequest(), call, number); }
  void send(const Tracing& call, std::uint64_t number) { fill_and_send(lease_.traceRequest(), call, number); }
  void send(const UpdateView& call, std::uint64_t number) { fill_and_send(lease_.updateRequest(), call, number); }
  void send(KeepAlive /*call*/, std::uint64_t number) { await<KeepAlive>(lease_.keepAliveRequest().send(), number); }
  void send(GetStats /*call*/, std::uint64_t number) { await<GetStats>(lease_.statsRequest().send(), number); }
  void send(CloseContext /*call*/, std::uint64_t number) { await<CloseContext>(lease_.closeRequest().send(), number); }

  void send(const Greet& call, std::uint64_t number) {
    auto request = worker_.greetRequest();
    write(request, call);
    request.setCaller(kj::heap<PeerServer>(calls));
    auto response = request.send();
    calls.peer = response.getCallee();
    await<Greet>(kj::mv(response), number);
  }
  void send(const RegisterAddress& call, std::uint64_t number) {
    fill_and_send(calls.peer.enrolRequest(), call, number);
  }
  void send(const GetStepIds& call, std::uint64_t number) {
    fill_and_send(calls.peer.getStepIdsRequest(), call, number);
  }
  void send(const AwaitGroupView& call, std::uint64_t number) {
    fill_and_send(calls.peer.awaitLineupRequest(), call, number);
  }
  void send(const Withdraw& call, std::uint64_t number) { fill_and_send(calls.peer.withdrawRequest(), call, number); }

  KjPipe pipe;
  Calls calls;
  std::vector<std::pair<std::uint64_t, Result<Reply>>> replies;

 private:
  template <class RpcRequest, class Call>
  void fill_and_send(RpcRequest request, const Call& call, std::uint64_t number) {
    write(request, call);
    await<Call>(request.send(), number);
  }

  template <class Call, class Results>
  void await(capnp::RemotePromise<Results> response, std::uint64_t number) {
    auto on_response = [this, number](capnp::Response<Results>&& results) {
      if (results.hasError()) {
        replies.emplace_back(number, read_error(results.getError()));
      } else if constexpr (std::is_same_v<typename Call::Reply, Done>) {
        replies.emplace_back(number, Reply(Done{}));
      } else {
        try {
          replies.emplace_back(number, Reply(read(results)));
        } catch (const Error& error) {
          replies.emplace_back(number, Error(Code::unavailable, "a malformed answer: " + error.message()));
        }
      }
    };
    auto on_exception = [this, number](kj::Exception&& exception) {
      const bool unknown_method = exception.getType() == kj::Exception::Type::UNIMPLEMENTED;
      replies.emplace_back(number, Error(unknown_method ? Code::unimplemented : Code::unavailable,
                                         std::string("the call failed: ") + exception.getDescription().cStr()));
    };
    tasks_.add(response.then(kj::mv(on_response)).catch_(kj::mv(on_exception)));
  }

  void taskFailed(kj::Exception&& /*exception*/) override { pipe.shutdownWrite(); }

  capnp::TwoPartyVatNetwork network_;
  capnp::RpcSystem<capnp::rpc::twoparty::VatId> system_;
  wire::Worker::Client worker_ = nullptr;
  wire::Lease::Client lease_ = nullptr;
  kj::TaskSet tasks_{*this};
};

}  // namespace

class Control::Bridge {
 public:
  explicit Bridge(Side side) {
    const kj::WaitScope scope(loop_);
    connection_.emplace(side);
  }
  Bridge(const Bridge&) = delete;
  Bridge& operator=(const Bridge&) = delete;
  ~Bridge() noexcept { disconnect(); }

  template <class F>
  Actions turn(F f) {
    if (!connection_) return {.broken = true};
    Actions actions;
    try {
      kj::WaitScope scope(loop_);
      f(*connection_);
      scope.poll();
      actions = {connection_->pipe.take_output(), std::exchange(connection_->calls.fresh, {}),
                 connection_->pipe.shut_down()};
    } catch (const kj::Exception&) {
      actions.broken = true;
    }
    for (auto& [number, reply] : std::exchange(connection_->replies, {})) {
      const auto waiting = promises.extract(number);
      if (waiting && reply) waiting.mapped().set(std::move(*reply));
      if (waiting && !reply) waiting.mapped().fail(reply.error());
    }
    return actions;
  }

  void disconnect() noexcept {
    if (!connection_) return;
    try {
      kj::WaitScope scope(loop_);
      // A call in progress holds the RPC system's state until it has ended.
      connection_->calls.open.clear();
      connection_->calls.peer = nullptr;
      scope.poll();
      connection_.reset();
      scope.poll();
    } catch (...) {  // NOLINT(bugprone-empty-catch): KJ's destructors may throw, and the connection is over anyway.
    }
  }

  std::map<std::uint64_t, Promise<Reply>> promises;
  std::uint64_t next_call = 0;

 private:
  kj::EventLoop loop_;
  std::optional<Connection> connection_;
};

Control::Control(Side side) : bridge_(std::make_unique<Bridge>(side)) {}

Control::~Control() = default;

Control::Actions Control::receive(std::span<const std::byte> bytes) {
  return bridge_->turn([&](Connection& connection) { connection.pipe.feed(bytes); });
}

Control::Actions Control::call(const Request& request, Promise<Reply> promise) {
  const std::uint64_t number = bridge_->next_call++;
  bridge_->promises.emplace(number, std::move(promise));
  return bridge_->turn(
      [&](Connection& connection) { std::visit([&](const auto& call) { connection.send(call, number); }, request); });
}

Control::Actions Control::answer(std::uint64_t number, Result<Reply> reply) {
  return bridge_->turn([&](Connection& connection) {
    if (auto waiting = connection.calls.open.extract(number)) waiting.mapped()->fulfill(std::move(reply));
  });
}

void Control::fail(const Error& error) {
  for (const auto& [number, promise] : std::exchange(bridge_->promises, {})) promise.fail(error);
  bridge_->disconnect();
}

}  // namespace coterie::detail
