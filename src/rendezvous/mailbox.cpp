#include <coterie/base/promise.hpp>

#include <coterie/tensor/bundle.hpp>

#include <deque>
#include <list>

#include <fmt/format.h>

#include "base/checked_mutex.hpp"
#include "base/sweeps.hpp"
#include "rendezvous/mailboxes.hpp"

namespace coterie {
namespace detail {

class MailQueue {
 public:
  MailQueue(std::weak_ptr<Mailboxes> owner, std::string name) : owner_(std::move(owner)), name_(std::move(name)) {}

  void resize(MailboxCapacity capacity) {
    Removed removed;
    const std::lock_guard lock(mutex_);
    capacity_ = capacity;
    match_waiters(removed);
  }

  bool try_post(Message& message) {
    Removed removed;
    const std::lock_guard lock(mutex_);
    if (closed_) throw Error(*closed_);
    if (full()) return false;
    accept(std::move(message));
    match_waiters(removed);
    return true;
  }

  static Async<> post(std::shared_ptr<MailQueue> self, Message message) {
    const Future<> accepted;
    {
      Removed removed;
      std::list<Post> entry;  // allocated before the lock, since a failure would drop the tensor
      entry.push_back({std::move(message), accepted.promise()});
      const std::lock_guard lock(self->mutex_);
      self->posts_.splice(self->posts_.end(), entry);
      self->match_waiters(removed);
    }
    co_await self->await_or_dequeue(accepted);
  }

  std::optional<Message> try_receive() {
    Removed removed;
    const std::lock_guard lock(mutex_);
    if (messages_.empty()) return std::nullopt;
    bytes_ -= carried_bytes(messages_.front().tensor);
    Message message = std::move(messages_.front());
    messages_.pop_front();
    match_waiters(removed);
    return message;
  }

  Async<Message> receive() {
    const Future<Message> message;
    Removed removed;
    const std::lock_guard lock(mutex_);
    receivers_.push_back({message.promise()});
    match_waiters(removed);
    return await_or_dequeue(message);
  }

  void close(const Error& reason) {
    Removed removed;
    const std::lock_guard lock(mutex_);
    if (!closed_) closed_ = reason;
    match_waiters(removed);
  }

  /// Frees the name before it wakes the waiters, so that a waiter which opens the name again gets a new mailbox.
  void close_and_free_name() {
    if (const auto owner = owner_.lock()) owner->free_name(name_, *this);
    close(Error(Code::aborted, fmt::format("mailbox '{}' was closed", name_)));
  }

  /// The number of messages in the queue, and their bytes.
  std::pair<std::size_t, std::size_t> load() const {
    const std::lock_guard lock(mutex_);
    return {messages_.size(), bytes_};
  }

  void add_to(StatusBuilder& status, const std::string& name) const {
    const std::lock_guard lock(mutex_);
    for (const Receiver& receiver : receivers_) {
      if (receiver.promise.wanted()) status.add_wait(Wait::Kind::receive, "mailbox '" + name + "'", 0, receiver.since);
    }
  }

 private:
  struct Receiver {
    Promise<Message> promise;
    Instant since = coarse_now();
  };
  struct Post {
    Message message;
    Promise<> accepted;
  };
  /// Entries that left the queue under `mutex_`. An entry may hold the last copy of a tensor, whose `release` callback
  /// is user code, so declare a `Removed` before the lock: it is then destroyed after the unlock.
  struct Removed {
    std::list<Post> posts;
    std::list<Receiver> receivers;
  };

  template <class Entry>
  static void move_front(std::list<Entry>& from, std::list<Entry>& to) noexcept {
    to.splice(to.end(), from, from.begin());
  }

  template <class Entry, class Predicate>
  static void move_if(std::list<Entry>& from, std::list<Entry>& to, Predicate predicate) {
    for (auto next = from.begin(); next != from.end();) {
      const auto entry = next++;
      if (predicate(*entry)) to.splice(to.end(), from, entry);
    }
  }

  /// Awaits `future`, and takes its entry out of the queue if the wait is cancelled.
  template <class T>
  Async<T> await_or_dequeue(Future<T> future) {
    try {
      co_return co_await future.get();
    } catch (const Error&) {
      Removed removed;
      const std::lock_guard lock(mutex_);
      if (!sweeps_.due(posts_.size() + receivers_.size())) throw;
      move_if(posts_, removed.posts, [](const Post& post) { return !post.accepted.wanted(); });
      move_if(receivers_, removed.receivers, [](const Receiver& receiver) { return !receiver.promise.wanted(); });
      throw;
    }
  }

  bool full() const noexcept { return messages_.size() >= capacity_.messages || bytes_ >= capacity_.bytes; }

  void accept(Message&& message) { bytes_ += carried_bytes(messages_.emplace_back(std::move(message)).tensor); }

  /// Gives messages to waiting receivers, and accepts waiting posts while there is room. Afterwards posts wait only if
  /// the queue is full, and receivers only if it is empty. A closed queue fails the waiters that remain.
  void match_waiters(Removed& removed) {
    for (;;) {
      if (!receivers_.empty() && !messages_.empty()) {
        const std::size_t bytes = carried_bytes(messages_.front().tensor);
        if (receivers_.front().promise.offer(messages_.front())) {
          bytes_ -= bytes;
          messages_.pop_front();
        }
        move_front(receivers_, removed.receivers);
      } else if (!posts_.empty() && !full() && !closed_) {
        if (posts_.front().accepted.set()) accept(std::move(posts_.front().message));
        move_front(posts_, removed.posts);
      } else {
        break;
      }
    }
    if (!closed_) return;
    for (const Post& post : posts_) post.accepted.fail(*closed_);
    for (const Receiver& receiver : receivers_) receiver.promise.fail(*closed_);
    removed.posts.splice(removed.posts.end(), posts_);
    removed.receivers.splice(removed.receivers.end(), receivers_);
  }

  const std::weak_ptr<Mailboxes> owner_;
  const std::string name_;

  mutable CheckedMutex mutex_;
  MailboxCapacity capacity_;
  std::deque<Message> messages_;
  std::size_t bytes_ = 0;
  std::list<Post> posts_;
  std::list<Receiver> receivers_;
  Sweeps sweeps_;
  std::optional<Error> closed_;
};

Mailbox Mailboxes::open(const std::string& name, std::optional<MailboxCapacity> capacity) {
  constexpr std::size_t most = 1024;
  if (capacity && (capacity->messages == 0 || capacity->bytes == 0)) {
    throw Error(Code::invalid_argument, fmt::format("mailbox '{}' needs room for a message and a byte at least", name));
  }
  std::unique_lock lock(mutex_);
  if (queues_.size() >= most && !queues_.contains(name)) {
    throw Error(Code::resource_exhausted, fmt::format("no room for mailbox '{}': a server has at most {}", name, most));
  }
  std::shared_ptr<MailQueue>& queue = queues_[name];
  if (!queue) queue = std::make_shared<MailQueue>(weak_from_this(), name);
  Mailbox mailbox;
  mailbox.queue_ = queue;
  const std::optional<Error> closed = closed_;
  lock.unlock();  // `close` and `resize` may drop tensors
  if (closed) mailbox.queue_->close(*closed);
  if (capacity) mailbox.queue_->resize(*capacity);
  return mailbox;
}

Async<> Mailboxes::post(const std::string& name, Message message) {
  return MailQueue::post(open(name).queue_, std::move(message));
}

bool Mailboxes::try_post(const std::string& name, Message message) { return open(name).queue_->try_post(message); }

void Mailboxes::close(const Error& reason) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  closed_ = reason;
  const auto queues = queues_;
  lock.unlock();  // closing a queue may drop tensors
  for (const auto& [name, queue] : queues) queue->close(reason);
}

void Mailboxes::free_name(const std::string& name, const MailQueue& queue) {
  const std::lock_guard lock(mutex_);
  // The caller holds `queue`, so erasing its entry drops no tensor.
  const auto found = queues_.find(name);
  if (found != queues_.end() && found->second.get() == &queue) queues_.erase(found);
}

void Mailboxes::add_to(StatusBuilder& status) const {
  const std::lock_guard lock(mutex_);
  status.begin_session(0, nullptr);
  for (const auto& [name, queue] : queues_) queue->add_to(status, name);
}

std::size_t Mailboxes::bytes() const {
  const std::lock_guard lock(mutex_);
  std::size_t bytes = 0;
  for (const auto& [name, queue] : queues_) bytes += queue->load().second;
  return bytes;
}

namespace {

MailQueue& checked(const std::shared_ptr<MailQueue>& queue) {
  if (!queue) throw Error(Code::failed_precondition, "this is no mailbox: get one from Server::mailbox");
  return *queue;
}

Async<Message> receive(std::shared_ptr<MailQueue> queue) { co_return co_await checked(queue).receive(); }

}  // namespace
}  // namespace detail

Async<Message> Mailbox::recv() const { return detail::receive(queue_); }

std::optional<Message> Mailbox::try_recv() const { return detail::checked(queue_).try_receive(); }

std::size_t Mailbox::size() const { return detail::checked(queue_).load().first; }

void Mailbox::close() const {
  // A copy, because the `release` of a dropped tensor may destroy this object.
  const std::shared_ptr<detail::MailQueue> queue = queue_;
  detail::checked(queue).close_and_free_name();
}

}  // namespace coterie
