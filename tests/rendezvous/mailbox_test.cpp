#include <array>
#include <future>
#include <optional>

#include "rendezvous/mailboxes.hpp"
#include "support/cluster.hpp"

namespace {

/// Mailboxes on a loop that moves only when the test polls it.
struct PolledMailboxes {
  /// Runs `body` up to its first wait.
  template <class T>
  void start(co::Async<T> body) {
    scope.spawn(record_error(std::move(body), &errors));
    poll();
  }
  void poll() {
    io.restart();
    io.poll();
  }

  template <class T>
  static co::Async<> record_error(co::Async<T> body, std::vector<co::Error>* errors) {
    try {
      co_await std::move(body);
    } catch (const co::Error& error) {
      errors->push_back(error);
    }
  }

  std::shared_ptr<co::detail::Mailboxes> mailboxes = std::make_shared<co::detail::Mailboxes>();
  std::vector<co::Error> errors;
  asio::io_context io;
  co::Scope scope{io.get_executor()};
};

/// Makes a message whose `release` finds out whether a mutex of `mailboxes` is held. It asks from another thread, so
/// that a held mutex fails the test instead of hanging it.
struct LockProbe {
  co::Message message(const co::detail::Mailboxes& mailboxes) {
    const auto release = [this, &mailboxes] {
      bytes = std::async(std::launch::async, [&mailboxes] { return mailboxes.bytes(); });
      released_unlocked = bytes.wait_for(10s) == std::future_status::ready;
    };
    return {.tensor = co::Tensor::wrap<int>({1}, values, release)};
  }

  std::array<int, 1> values{};
  std::future<std::size_t> bytes;
  bool released_unlocked = false;
};

}  // namespace

TEST_CASE("a mailbox releases a dropped tensor with no lock held", "[mailbox]") {
  PolledMailboxes m;
  LockProbe probe;
  const co::Mailbox mailbox = m.mailboxes->open("in", co::MailboxCapacity{.messages = 1});
  REQUIRE(m.mailboxes->try_post("in", {.tensor = number(1)}));
  m.start(m.mailboxes->post("in", probe.message(*m.mailboxes)));
  REQUIRE_FALSE(probe.bytes.valid());

  SECTION("the server stops") { m.mailboxes->close({co::Code::aborted, "stopped"}); }
  SECTION("the mailbox is closed") { mailbox.close(); }
  SECTION("the post is cancelled") { m.scope.cancel(); }
  SECTION("room appears for a post that has just been cancelled") {
    const bool by_resizing = GENERATE(false, true);
    m.scope.cancel();
    m.io.restart();
    m.io.poll_one();  // delivers the signal, but does not resume the post
    REQUIRE_FALSE(probe.bytes.valid());
    if (by_resizing) m.mailboxes->open("in", co::MailboxCapacity{.messages = 2});
    CHECK(mailbox.try_recv().has_value());
  }
  m.poll();
  CHECK(probe.released_unlocked);
  CHECK(m.errors.size() == 1);
}

TEST_CASE("closing a mailbox makes room for another name", "[mailbox]") {
  const Cluster c(1);
  const co::Server& server = c.servers[0];
  for (int i = 0; i < 1024; ++i) server.mailbox(std::to_string(i));
  check_error(error_of([&] { server.mailbox("extra"); }), co::Code::resource_exhausted);
  server.mailbox("7").close();
  c.wait(c.worker(0).post("extra", number(1)));
  CHECK(c.wait(server.mailbox("extra").recv()).tensor == number(1));
  check_error(error_of([&] { server.mailbox("7"); }), co::Code::resource_exhausted);
}

TEST_CASE("closing a mailbox aborts its waiters, and keeps what it had accepted", "[mailbox]") {
  PolledMailboxes m;
  const co::Mailbox mailbox = m.mailboxes->open("in", co::MailboxCapacity{.messages = 1});
  const bool full = GENERATE(false, true);
  if (full) {
    REQUIRE(m.mailboxes->try_post("in", {.tensor = number(1)}));
    m.start(m.mailboxes->post("in", {.tensor = number(2)}));
  } else {
    m.start(mailbox.recv());
  }
  REQUIRE(m.errors.empty());
  mailbox.close();
  m.poll();
  REQUIRE(m.errors.size() == 1);
  check_error(m.errors[0], co::Code::aborted, "mailbox 'in' was closed");

  if (full) CHECK(co::sync_wait(mailbox.recv()).tensor == number(1));
  check_error(error_of([&] { co::sync_wait(mailbox.recv()); }), co::Code::aborted, "closed");
}

TEST_CASE("a closed mailbox's name opens a new mailbox, which the old copies do not touch", "[mailbox]") {
  PolledMailboxes m;
  const co::Mailbox old = m.mailboxes->open("in", co::MailboxCapacity{.messages = 1});
  REQUIRE(m.mailboxes->try_post("in", {.tensor = number(1)}));
  old.close();
  for (const int value : {2, 3}) CHECK(m.mailboxes->try_post("in", {.tensor = number(value)}));
  old.close();
  const co::Mailbox fresh = m.mailboxes->open("in");
  CHECK(old.size() == 1);
  CHECK(fresh.size() == 2);

  m.mailboxes.reset();
  fresh.close();
  CHECK(co::sync_wait(fresh.recv()).tensor == number(2));
  check_error(error_of([] { co::Mailbox().close(); }), co::Code::failed_precondition);
}
