#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/base/error.hpp>
#include <coterie/rendezvous/message.hpp>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

namespace coterie {

/// A mailbox is full once it holds this many messages, or this many bytes. One message alone may be larger.
struct MailboxCapacity {
  std::size_t messages = 256;
  std::size_t bytes = std::size_t{64} << 20U;
};

namespace detail {
class MailQueue;
class Mailboxes;
}  // namespace detail

/// A bounded queue that belongs to a server. Any client may post to it, with `Device::post`, and come and go. Copies
/// share the queue, and may be used from any thread.
class Mailbox {
 public:
  Mailbox() = default;

  /// The oldest message. A receive that is cancelled loses none. Once the mailbox is closed or its server has stopped,
  /// the messages that it had accepted can still be received, and then `recv` throws `aborted`.
  Async<Message> recv() const;
  /// The oldest message, if there is one.
  std::optional<Message> try_recv() const;
  /// How many messages the mailbox holds.
  std::size_t size() const;
  /// Closes the mailbox for all its copies and frees its name; a server has room for 1,024 open mailboxes. Receives and
  /// posts that are waiting throw `aborted`. Messages that were accepted can still be received through existing copies.
  /// A later `Server::mailbox` or post with that name opens a new, empty mailbox. Closing twice does nothing.
  void close() const;

  explicit operator bool() const noexcept { return queue_ != nullptr; }

 private:
  friend class detail::Mailboxes;

  std::shared_ptr<detail::MailQueue> queue_;
};

}  // namespace coterie
