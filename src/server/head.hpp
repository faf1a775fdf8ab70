#pragma once

// Both ends of `ServerOptions::join`.

#include <coterie/base/log.hpp>
#include <coterie/base/scope.hpp>

#include <map>
#include <memory>

#include "link/link.hpp"

namespace coterie::detail {

/// The workers that have joined a server. Each is listed while its link lives and is heard. Nothing else is kept, so a
/// head that restarts has its list again as soon as the workers have dialled. Used on the server's strand.
class Head : public std::enable_shared_from_this<Head> {
 public:
  /// `incarnation` makes the versions of the list differ from those of an earlier process.
  Head(const asio::any_io_executor& executor, std::uint64_t incarnation, LogSink log)
      : version_((incarnation >> 1U) + 1), log_(std::move(log)), watchers_(executor) {}

  void enlist(const std::shared_ptr<Link>& link, Listing worker);
  static Async<Reply> list(std::shared_ptr<Head> self, std::shared_ptr<Link> link, std::uint64_t known_version);
  /// Cuts all its links.
  void close();

 private:
  struct Caller {
    std::shared_ptr<Link> link;
    std::optional<Listing> worker{};
  };

  /// Takes the link over, unless it has already.
  Caller& keep(const std::shared_ptr<Link>& link);
  static Async<> watch(std::shared_ptr<Head> self, std::shared_ptr<Link> link);

  std::uint64_t version_;
  const LogSink log_;
  /// By the order of their coming.
  std::map<std::uint64_t, Caller> callers_;
  std::map<const Link*, std::uint64_t> numbers_;
  std::uint64_t next_number_ = 0;
  Condition changed_;
  Scope watchers_;
};

struct Enlistment {
  std::string head;
  Listing worker;
  LinkOptions links;
  /// For the first time only.
  Duration timeout;
  LogSink log;
};

/// Keeps the worker listed at its head until it is cancelled. `listed` is set at the first success, or else fails with
/// why there was none in time, which ends the coroutine.
Async<> stay_enlisted(Enlistment enlistment, Promise<> listed);

}  // namespace coterie::detail
