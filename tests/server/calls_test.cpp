// Calls between the two ends of a `Link`, and their encoding.

#include <atomic>

#include "link/link.hpp"
#include "membership/context_membership.hpp"
#include "support/cluster.hpp"
#include "wire/capnp.hpp"
#include "wire/control_codec.hpp"

#include <kj/async.h>
#include <asio/use_future.hpp>

namespace {

using namespace co::detail;

/// Counts the calls that `answer_or_wait` is serving, and those that were cancelled.
struct Served {
  std::atomic<int> waiting{0};
  std::atomic<int> cancelled{0};
};

/// Echoes `GetStepIds`, never answers `Explain`, and answers anything else with `Done`.
co::Async<Reply> answer_or_wait(std::shared_ptr<Served> served, Request request) {
  if (const auto* ids = std::get_if<GetStepIds>(&request)) co_return GetStepIds::Reply{ids->keys};
  if (!std::holds_alternative<Explain>(request)) co_return Done{};
  ++served->waiting;
  try {
    co_await co::sleep(2 * patience);
  } catch (const co::Error&) {
    ++served->cancelled;
    throw;
  }
  co_return Done{};
}

co::Async<LinkHold> accept_one(std::unique_ptr<Listener> listener, Link::Service service) {
  std::unique_ptr<Stream> stream = co_await listener->accept();
  co_return co_await Link::accept(std::move(stream), LinkOptions(), std::move(service));
}

using LinkPtr = std::shared_ptr<Link>;
using LinkTest = co::Async<> (*)(LinkPtr dialler, LinkPtr acceptor, std::shared_ptr<Served> served);

/// Runs `body` with both ends of a new link. The acceptor's `Service` is `answer_or_wait`.
co::Async<> with_link(LinkTest body) {
  const auto served = std::make_shared<Served>();
  const auto network = tcp_network();
  const Address any_port{"127.0.0.1", 0};
  std::unique_ptr<Listener> listener = co_await network->listen(any_port, false);
  const LinkOptions options{.transport = co::Transport::tcp};
  co::Async<LinkHold> dialling = Link::dial(listener->address().str(), options);
  Link::Service service = [served](LinkPtr /*link*/, Request request) {
    return answer_or_wait(served, std::move(request));
  };
  const auto ends = co_await co::all(std::move(dialling), accept_one(std::move(listener), std::move(service)));
  co_await body(std::get<0>(ends).link(), std::get<1>(ends).link(), served);
}

void run_with_link(LinkTest body) { Cluster().wait(with_link(body)); }

// These run on the loop's thread, where Catch's macros may not, so they throw instead.

void expect(bool holds, const char* what) {
  if (!holds) throw co::Error(co::Code::internal, std::string("expected that ") + what);
}

template <class T>
bool failed_with(const co::Result<T>& result, co::Code code) {
  return !result && result.error().code() == code;
}

co::Async<> until_one(const std::atomic<int>* count) {
  while (*count != 1) co_await co::sleep(1ms);
}

Link::Owner silent_owner() {
  return {[](DataMessage&&) {}, [] {}, [](const co::Error&) {}, std::make_shared<Allocator>()};
}

co::Async<> call_both_ways(LinkPtr dialler, LinkPtr acceptor, std::shared_ptr<Served> served) {
  const GetStepIds request{{1, 2}};
  const GetStepIds::Reply reply = co_await dialler->call(request);
  expect(reply.ids == request.keys, "the service answers");
  const auto refused = co_await co::attempt(acceptor->call(request));
  expect(failed_with(refused, co::Code::unavailable), "an end with no handler refuses");
  co_await acceptor->call(Ping{});

  Link::Owner owner = silent_owner();
  owner.on_call = [served](Request call) { return answer_or_wait(served, std::move(call)); };
  dialler->own(std::move(owner));
  co_await acceptor->call(request);
  const auto mistyped = co_await co::attempt(acceptor->call(GetStats{}));
  expect(failed_with(mistyped, co::Code::unavailable), "a reply of the wrong type is an error");
  dialler->cut(co::Error(co::Code::aborted, "done"));
}

co::Async<> cancel_one_call(LinkPtr dialler, LinkPtr /*acceptor*/, std::shared_ptr<Served> served) {
  const Future<Reply> other = dialler->tell(Explain{});
  co_await until_one(&served->waiting);
  const auto late = co_await co::attempt(co::within(1ms, dialler->call(Explain{})));
  expect(failed_with(late, co::Code::deadline_exceeded), "the wait ends");
  co_await until_one(&served->cancelled);
  co_await dialler->call(KeepAlive{});
  expect(served->cancelled == 1 && !other.ready(), "the other call goes on");

  served->cancelled = 0;
  dialler->cut(co::Error(co::Code::aborted, "done"));
  co_await until_one(&served->cancelled);
}

co::Async<> call_past_the_limits(LinkPtr dialler, LinkPtr /*acceptor*/, std::shared_ptr<Served> /*served*/) {
  const RegisterAddress invalid{{Contact{"/job:w"}}};
  const auto refused = co_await co::attempt(dialler->call(invalid));
  expect(failed_with(refused, co::Code::invalid_argument), "an invalid request is refused");

  AwaitGroupView large{.group = std::string(2 * co::Quotas().frame_bytes, 'g')};
  const auto mistyped = co_await co::attempt(dialler->call(large));
  expect(!mistyped && mistyped.error().message().ends_with("wrong type"), "frame_bytes does not limit a call");
  large.group.resize(longest_control_message, 'g');
  const auto too_long = co_await co::attempt(dialler->call(large));
  expect(failed_with(too_long, co::Code::resource_exhausted), "a call past the limit fails");
  co_await dialler->call(Ping{});
}

co::Async<> wait_until_sent(LinkPtr dialler, LinkPtr acceptor, std::shared_ptr<Served> /*served*/) {
  acceptor->own(silent_owner());
  co_await dialler->sent();
  const Value value{.transfer = 1, .outcome = {co::Tensor::zeros(co::DType::u8, {8 << 20})}};
  dialler->send(value);
  co_await dialler->sent();
  expect(!dialler->has_unsent(), "all is written");
  dialler->send(value);
  co::Async<> waiting = dialler->sent();
  dialler->cut(co::Error(co::Code::aborted, "done"));
  co_await std::move(waiting);
}

co::Async<co::Tensor> multiply_on_a_new_worker() {
  const co::Server server = co_await co::Server::start(co::ServerOptions());
  const co::Context ctx = co_await co::Context::connect(co::ClusterSpec::parse("worker=" + server.address()));
  const co::Handle product = ctx.device(task(0)).run("MatMul", matrix_m(), matrix_m());
  co::Tensor result = co_await product.fetch();
  co_await ctx.close();
  co_await server.stop();
  co_return result;
}

}  // namespace

TEST_CASE("either end of a link may call", "[calls]") { run_with_link(call_both_ways); }

TEST_CASE("cancelling a call, or ending its link, cancels the callee", "[calls]") { run_with_link(cancel_one_call); }

TEST_CASE("an invalid or oversized call fails alone", "[calls]") { run_with_link(call_past_the_limits); }

TEST_CASE("sent ends when all is written, or the link ends", "[calls]") { run_with_link(wait_until_sent); }

TEST_CASE("a context works on a thread that has the host's own KJ event loop", "[calls]") {
  kj::EventLoop hosts_loop;
  const kj::WaitScope scope(hosts_loop);
  asio::io_context io;
  auto product = asio::co_spawn(io, multiply_on_a_new_worker(), asio::use_future);
  while (product.wait_for(0s) != std::future_status::ready) REQUIRE(io.run_one_for(patience) == 1);
  CHECK(product.get() == m_times_m());
}

TEST_CASE("every request and reply reads back as it was written", "[calls]") {
  const Contact contact{task(1), "h:1", 7};
  const View::Member member{2, task(1), "h:1", 3, co::Error(co::Code::aborted, "lost", "t", "op"), {"GPU"}};
  const auto view = std::make_shared<const View>(View{3, {{0, client_task()}, member}, 4});
  const ViewDelta delta{6, 7, {member}, {1}, {{3, 4, 2}}};
  const std::vector<Request> requests{
      CreateContext{{9, 1s, 2s, {}, co::Transport::tcp}, 2, 1, view},
      Attach{1, 2, 3, 4},
      Explain{1, 2, 3},
      KeepAlive{},
      UpdateView{delta},
      GetStats{},
      CloseContext{},
      Greet{contact, task(0), 7, true, 2s, "10.0.0.1", true},
      RegisterAddress{{contact}},
      GetStepIds{{5, 6}, true},
      AwaitGroupView{"group", 1, 2, 3, 4, 5, 6, {7, true}, true},
      Ping{},
      GetStatus{true},
      Tracing{Tracing::Action::collect, 8, 0},
      ResetLink{1, 2, "why"},
      Retire{},
      StoreCall{StoreCall::Action::compare_set, "key", "new", "old", -3, true, {task(0)}},
      Drain{true},
      Enlist{{"worker", "h:1", 7}},
      ListWorkers{5}};
  CHECK(requests.size() == std::variant_size_v<Request>);
  for (const Request& request : requests) {
    const auto bytes = encode_request(3, request);
    const ControlMessage read = decode_control(bytes);
    CHECK((encode_request(read.call, *std::get<co::Result<Request>>(read.body)) == bytes));
  }

  const co::Stats stats{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17};
  const co::Wait wait{co::Wait::Kind::send, "x", 9, 1, {contact.task}, 2s};
  const TraceRecord record{1, 2, 3, 4, 5, 0, 6, 7, TraceRecord::Kind::collective, true};
  const std::vector<Reply> replies{Done{},
                                   CreateContext::Reply{7, "h", 1, {{"Op", 1, 2, 3, 4}}, {"GPU"}},
                                   Attach::Reply{true},
                                   stats,
                                   Greet::Reply{1, true, 3s, {contact}},
                                   RegisterAddress::Reply{{contact}},
                                   GetStepIds::Reply{{1}},
                                   GroupView{1, named_group_bit + 2, {contact}, {{7, true}}, true},
                                   co::TaskStatus{.version = "1", .links = {{contact.task, 9}}, .waits = {wait}},
                                   Tracing::Reply{1, {record}, {"Op"}, 2, true, "host"},
                                   StoreCall::Reply{true, "value", -4, {"a", "b"}},
                                   ListWorkers::Reply{5, {{"worker", "h:1", 7}}}};
  CHECK(replies.size() == std::variant_size_v<Reply>);
  for (const Reply& reply : replies) {
    const auto bytes = encode_answer(3, reply);
    const ControlMessage read = decode_control(bytes);
    CHECK((encode_answer(read.call, std::get<co::Result<Reply>>(read.body)) == bytes));
  }
  CHECK(std::get<co::Stats>(*std::get<co::Result<Reply>>(decode_control(encode_answer(0, Reply(stats))).body)) ==
        stats);
}

TEST_CASE("a group with an op's id, and a view with no client, are refused", "[calls]") {
  const auto bytes = encode_answer(1, Reply(GroupView{1, 2, {Contact{task(0)}}}));
  CHECK(!std::get<co::Result<Reply>>(decode_control(bytes).body));

  const View::Member worker{2, task(0)};
  const auto view = std::make_shared<const View>(View{3, {{client_member, "/job:client/task:0"}, worker}});
  const auto membership = std::make_shared<ContextMembership>(ContextSettings{}, worker.id, view, nullptr);
  check_error(error_of([&] { membership->apply(std::make_shared<const View>(View{3, {worker}})); }),
              co::Code::invalid_argument, "no client");
}

TEST_CASE("a request of an unknown kind is unimplemented, and damage gives nothing but an Error", "[calls]") {
  std::vector<std::byte> unknown = encode_request(1, Ping{});
  const std::vector<std::byte> other = encode_request(1, KeepAlive{});
  *std::ranges::mismatch(unknown, other).in1 = std::byte{200};
  check_error(std::get<co::Result<Request>>(decode_control(unknown).body).error(), co::Code::unimplemented, "200");

  const auto good = encode_request(1, UpdateView{{6, 7, {{2, task(1), "h:1"}}, {1}, {{3, 4, 2}}}});
  for (std::size_t place = 0; place < good.size(); ++place) {
    for (const std::byte flip : {std::byte{0x01}, std::byte{0x80}}) {
      std::vector<std::byte> bytes = good;
      bytes[place] ^= flip;
      try {
        decode_control(bytes);
      } catch (const co::Error& error) {
        REQUIRE(error.code() == co::Code::data_loss);
      }
    }
  }
}
