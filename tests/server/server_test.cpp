#include <filesystem>
#include <set>

#include "link/link.hpp"
#include "support/cluster.hpp"
#include "support/process.hpp"
#include "support/sockets.hpp"

namespace {

using namespace co::detail;

std::string hello(std::uint16_t version = protocol_version) {
  std::string bytes = "COTERIE\n";
  bytes.append(reinterpret_cast<const char*>(&version), sizeof version);
  bytes.resize(48);
  return bytes;
}

std::string frame(std::uint32_t length, std::uint32_t tag, const std::string& body) {
  const FramePrefix prefix{length, tag};
  return std::string(reinterpret_cast<const char*>(&prefix), sizeof prefix) + body;
}

std::set<std::string> sockets_of(const std::string& process) {
  std::set<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/" + process + "/fd")) {
    std::error_code gone;
    const std::string target = std::filesystem::read_symlink(entry, gone);
    if (target.starts_with("socket:")) found.insert(target);
  }
  return found;
}

/// Notes what the server asks for, and listens on loopback all the same.
class WatchedNetwork final : public Network {
 public:
  co::Async<std::unique_ptr<Stream>> dial(Address address) override { return tcp_->dial(std::move(address)); }
  co::Async<std::unique_ptr<Listener>> listen(Address /*address*/, bool beyond_loopback) override {
    allowed = beyond_loopback;
    return tcp_->listen({"127.0.0.1", 0}, false);
  }
  std::string host() override { return tcp_->host(); }

  bool allowed = false;

 private:
  std::shared_ptr<Network> tcp_ = tcp_network();
};

// A client that speaks the protocol itself, and so can say what ours never would.

CreateContext creation(std::uint32_t attempt) {
  View view{.next_member = 2};
  view.members.push_back({.task = client_task(), .devices = 1});
  view.members.push_back({.id = 1, .task = task(0), .address = "127.0.0.1:1"});
  return {{.context = 7}, 1, attempt, std::make_shared<const View>(std::move(view))};
}

/// Sends `batch` in a fresh context, and gives the first value that comes back. Throws if the link ends first.
co::Async<Outcome> first_answer(std::string address, std::uint32_t attempt, Batch batch) {
  const LinkHold hold = co_await Link::dial(std::move(address), {});
  const Future<Outcome> answer;
  Link::Owner owner{.on_message =
                        [promise = answer.promise()](DataMessage&& message) {
                          if (const auto* value = std::get_if<Value>(&message)) promise.set(value->outcome);
                        },
                    .on_drained = [] {},
                    .on_broken = [promise = answer.promise()](const co::Error& error) { promise.fail(error); },
                    .allocator = std::make_shared<Allocator>()};
  co_await hold.link()->call(creation(attempt));
  hold.link()->own(std::move(owner));
  hold.link()->send(std::move(batch));
  co_return co_await answer.get();
}

co::Async<> explain(std::string address, bool same_incarnation) {
  const LinkHold hold = co_await Link::dial(std::move(address), {});
  const CreateContext::Reply reply = co_await hold.link()->call(creation(1));
  const Explain request{8, 1, reply.incarnation + (same_incarnation ? 0 : 1)};
  co_await hold.link()->call(request);
}

Batch fetch_of(Id handle) {
  return {.program = {.instructions = {send_instruction(client_member, 99, true)}, .operands = {handle}}};
}

}  // namespace

TEST_CASE("port 0 is reported, and a taken port is refused by number", "[listen]") {
  Cluster c;
  const std::string address = c.add_server().address();
  CHECK(port_of(address) != "0");
  check_error(c.error_of(co::Server::start({.listen = address})), co::Code::already_exists, port_of(address));
}

TEST_CASE("a child process inherits no socket", "[listen]") {
  const std::set<std::string> before = sockets_of("self");
  const Cluster c(2);
  c.wait(c.worker(0).put(number(1)).to(c.worker(1)).ready());
  CHECK(sockets_of("self").size() == before.size() + 8);
  const Process child({"sh", "-c", "echo started; exec sleep 60"});
  child.read_line();
  for (const std::string& socket : sockets_of(std::to_string(child.id()))) CHECK(before.contains(socket));
}

TEST_CASE("bad options name their field", "[errors]") {
  const Cluster c;
  const auto cluster = co::ClusterSpec::parse("worker=127.0.0.1:1");
  check_error(c.error_of(co::Server::start({.listen = "127.0.0.1"})), co::Code::invalid_argument, "port");
  check_error(c.error_of(co::Server::start({.cpu_devices = 0})), co::Code::invalid_argument, "cpu_devices");
  check_error(c.error_of(co::Server::start({.cluster = cluster, .task = task(1)})), co::Code::invalid_argument, "task");
  check_error(c.error_of(co::Context::connect({}, {.keep_alive = -1s})), co::Code::invalid_argument, "keep_alive");
}

TEST_CASE("dropping the last copy of a server stops it", "[close]") {
  Cluster c(1);
  c.servers.clear();
  check_error(c.wait(c.ctx.next_event()).cause.value(), co::Code::unavailable, task(0), "stopped");
}

TEST_CASE("a retried create replaces the earlier one, and a late one is refused", "[context]") {
  Cluster c;
  const std::string address = c.add_server().address();
  Pending first = c.start(first_answer(address, 1, {}));
  c.await_stats(0, [](const co::Stats& stats) { return stats.contexts == 1; });
  c.wait(first_answer(address, 3, fetch_of(1)));
  CHECK_FALSE(first.result());
  check_error(c.error_of(first_answer(address, 2, {})), co::Code::aborted, "later attempt");
  CHECK(c.stats(0).contexts == 1);
}

TEST_CASE("a server says that a context never existed, or that it has restarted", "[lease]") {
  Cluster c;
  check_error(c.error_of(explain(c.add_server().address(), true)), co::Code::aborted, "never existed");
  check_error(c.error_of(explain(c.add_server().address(), false)), co::Code::aborted, "restarted");
}

TEST_CASE("beyond loopback, a server needs a secret or to be told", "[auth]") {
  Cluster c;
  CHECK(c.add_server().address().starts_with("127.0.0.1:"));
  check_error(c.error_of(co::Server::start({.listen = "0.0.0.0:0"})), co::Code::permission_denied, "secret");

  Cluster watched;
  const auto network = std::make_shared<WatchedNetwork>();
  Network::install(asio::query(watched.runtime.executor(), asio::execution::context), network);
  watched.add_server({.secret = "open sesame"});
  CHECK(network->allowed);
  watched.add_server();
  CHECK_FALSE(network->allowed);
  watched.add_server({.insecure = true});
  CHECK(network->allowed);
}

TEST_CASE("a secret guards every link, and never crosses one", "[auth]") {
  const std::string secret = "correct horse battery staple";
  Cluster c;
  const Proxy proxy(c.add_server({.secret = secret}).address());
  c.spec = co::ClusterSpec::parse("worker=" + proxy.address() + "," + c.add_server({.secret = secret}).address());
  c.connect({.secret = secret});
  CHECK(c.fetch(c.worker(1).put(matrix_m()).to(c.worker(0))) == matrix_m());
  CHECK(proxy.connections() == 2);
  CHECK(proxy.transcript().find("COTERIE") != std::string::npos);
  CHECK(proxy.transcript().find("horse") == std::string::npos);
}

TEST_CASE("secrets that differ fail at once, and never fall back to none", "[auth][refusal]") {
  const auto [ours, theirs] = GENERATE(table<std::string, std::string>({{"a", "b"}, {"", "b"}, {"a", ""}}));
  const Log log;
  Cluster c;
  c.spec.set("worker", 0, c.add_server({.secret = theirs, .log = log.sink()}).address());
  check_error(c.error_of(co::Context::connect(c.spec, {.connect_timeout = 2 * patience, .secret = ours})),
              co::Code::unauthenticated, task(0), "secret");
  log.await("secret");
  CHECK(c.stats(0).contexts == 0);
  c.connect({.secret = theirs});
}

TEST_CASE("no op, device or handle from the wire is trusted", "[limits]") {
  const Cluster c(1);
  const co::Handle theirs = c.worker(0).put(number(1));
  c.wait(theirs.ready());
  const std::string address = c.servers[0].address();
  std::uint32_t attempt = 0;
  for (const Id guess : {0, 1, 2}) {
    const Outcome outcome = c.wait(first_answer(address, ++attempt, fetch_of(guess)));
    CHECK_FALSE(outcome.tensor);
    REQUIRE(outcome.failure);
    check_error(outcome.failure->error, co::Code::not_found, "no handle");
  }
  const Instruction receive{.kind = Instruction::Kind::receive, .id = 1};
  for (const Program& program : {
           Program{.instructions = {{.op = 1'000'000, .id = 1}}},
           Program{.instructions = {{.kind = Instruction::Kind::receive, .device = 1, .id = 1}}},
           Program{.instructions = {{.inputs = 9, .id = 1}}, .operands = List<Id>(9, 2)},
           Program{.instructions = {{.kind = Instruction::Kind::send, .id = 1}}},
           Program{.instructions = {{.kind = Instruction::Kind::receive}}},
           Program{.instructions = {receive, receive}},
       }) {
    check_error(c.error_of(first_answer(address, ++attempt, {.program = program})), co::Code::unavailable);
    CHECK(c.stats(0).contexts == 1);
  }
  CHECK(c.fetch(theirs) == number(1));
}

TEST_CASE("a connection that breaks the protocol is dropped with a line, and disturbs nobody", "[refusal]") {
  struct Case {
    std::string bytes;
    bool then_hangs_up;
    std::string line;
  };
  const std::vector<Case> cases{
      {"GET / HTTP/1.1\r\n", false, "does not speak"},
      {hello(protocol_version + 1), false, "protocol version"},
      {hello(1), false, "the peer speaks protocol version 1, and this side 2"},
      {hello().substr(0, 20), true, "during the handshake"},
      {hello() + frame(100, FramePrefix::control, "half"), true, "closed"},
      {hello() + frame(0xffffffff, FramePrefix::message, ""), false, "the limit is"},
      {hello() + frame(0, 9, ""), false, "no known tag"},
      {hello() + frame(64, FramePrefix::message, std::string(64, '\x7f')), false, "malformed"},
      {hello() + frame(64, FramePrefix::control, std::string(64, '\x7f')), false, "malformed control message"},
      {hello() + frame((32U << 20U) + 1, FramePrefix::control, ""), false, "a control message claims"},
  };
  const Log log;
  const Cluster c(1, {}, {.log = log.sink()});
  const Socket silent = Socket::dial(c.servers[0].address());
  for (const Case& bad : cases) {
    INFO(bad.line);
    const Socket socket = Socket::dial(c.servers[0].address());
    REQUIRE(socket.write(bad.bytes));
    if (bad.then_hangs_up) socket.shut_down(SHUT_WR);
    CHECK(socket.hung_up());
    log.await(bad.line);
    CHECK(c.fetch(c.worker(0).run("MatMul", matrix_m(), matrix_m())) == m_times_m());
  }
  CHECK(log.count("dropped a connection from 127.0.0.1:") >= cases.size());
}

TEST_CASE("a client names a worker that speaks another version", "[refusal]") {
  const Socket listener = Socket::listen();
  const Cluster c;
  Pending connecting = c.start(co::Context::connect(co::ClusterSpec::parse("worker=" + listener.address())));
  REQUIRE(listener.readable(patience));
  const Socket worker = listener.accept();
  const auto version = GENERATE(as<std::uint16_t>(), 1, 999);
  worker.write(hello(version));
  check_error(connecting.error(), co::Code::failed_precondition, task(0),
              "version " + std::to_string(version) + ", and this side 2");
}
