#pragma once

#include <coterie/rendezvous/mailbox.hpp>

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/checked_mutex.hpp"
#include "cluster/status_builder.hpp"

namespace coterie::detail {

/// A server's mailboxes. Each is made when it is first named, by its reader or by a post. Thread-safe.
/// Make it with `std::make_shared`, so that `Mailbox::close` can reach it.
class Mailboxes : public std::enable_shared_from_this<Mailboxes> {
 public:
  /// Throws `resource_exhausted` past 1,024 open mailboxes.
  Mailbox open(const std::string& name, std::optional<MailboxCapacity> capacity = {});
  /// Waits for room in the mailbox. A post that is cancelled has posted nothing.
  Async<> post(const std::string& name, Message message);
  bool try_post(const std::string& name, Message message);
  void close(const Error& reason);
  /// Does nothing unless `name` still belongs to `queue`.
  void free_name(const std::string& name, const MailQueue& queue);
  std::size_t bytes() const;
  void add_to(StatusBuilder& status) const;

 private:
  mutable CheckedMutex mutex_;
  std::map<std::string, std::shared_ptr<MailQueue>> queues_;
  std::optional<Error> closed_;
};

}  // namespace coterie::detail
