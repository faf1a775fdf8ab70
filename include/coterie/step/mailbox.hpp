#pragma once

#include <coterie/base/asio.hpp>
#include <coterie/base/error.hpp>
#include <coterie/cluster/survey.hpp>
#include <coterie/step/message.hpp>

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
/// share it, and may be used from any thread.
class Mailbox {
 public:
  Mailbox() = default;

  /// The oldest message. A receive that is cancelled loses none. Once the server has stopped, the messages that it had
  /// accepted can still be received, and then it throws `aborted`.
  Async<Message> recv() const;
  /// The oldest message, if there is one.
  std::optional<Message> try_recv() const;
  /// How many messages it holds.
  std::size_t size() const;

  explicit operator bool() const noexcept { return queue_ != nullptr; }

 private:
  friend class detail::Mailboxes;

  std::shared_ptr<detail::MailQueue> queue_;
};

namespace detail {

/// A server's mailboxes. Each is made when it is first named, by its reader or by a post. Thread-safe.
class Mailboxes {
 public:
  /// Throws `resource_exhausted` past a thousand or so mailboxes.
  Mailbox open(const std::string& name, std::optional<MailboxCapacity> capacity = {});
  /// Waits for room. A post that is cancelled has posted nothing.
  Async<> post(const std::string& name, Message message);
  bool try_post(const std::string& name, Message message);
  void close(const Error& reason);
  std::size_t bytes() const;
  void add_to(Survey& survey) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<MailQueue>> queues_;
  std::optional<Error> closed_;
};

}  // namespace detail
}  // namespace coterie
