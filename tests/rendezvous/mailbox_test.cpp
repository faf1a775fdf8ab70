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
