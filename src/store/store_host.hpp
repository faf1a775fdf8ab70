#pragma once

#include <functional>
#include <memory>
#include <string>

#include "store/barrier_table.hpp"
#include "store/key_table.hpp"

namespace coterie::detail {

class StoreHost;

/// What users' `Store`s share. It may outlive the loop.
struct StoreState {
  std::shared_ptr<Strand> strand;
  std::weak_ptr<StoreHost> host;  // locked only on the strand
};

/// One session's part in the store: it takes this task's calls to the holder, and on the holder it serves them. Used
/// on the session's strand.
class StoreHost : public std::enable_shared_from_this<StoreHost> {
 public:
  struct Setup {
    std::shared_ptr<Membership> membership;
    DeviceName holder;
    bool in_context = false;
    std::size_t most_bytes = 0;
    /// Lists a wait in the task's status, for as long as the result is kept.
    std::function<std::shared_ptr<void>(std::string what)> list_wait;
  };

  explicit StoreHost(Setup setup);

  static Async<StoreCall::Reply> ask(std::shared_ptr<StoreHost> self, StoreCall call);
  /// All but a wait takes effect before this returns, so a task's calls do in the order of their arrival.
  Async<Reply> serve(MemberId from, StoreCall call);
  void on_gone(MemberId member);
  void close(const Error& reason);

 private:
  static Async<StoreCall::Reply> call_holder(std::shared_ptr<StoreHost> self, StoreCall call);
  static Async<StoreCall::Reply> wait_at_barrier(std::shared_ptr<StoreHost> self, StoreCall call);
  static Async<> arrive(std::shared_ptr<StoreHost> self, StoreCall call, Promise<> passed);
  static Async<> leave_barrier(std::shared_ptr<StoreHost> self, StoreCall leave, std::shared_ptr<std::string> state,
                               Promise<> passed);
  static Async<Reply> answer(std::shared_ptr<StoreHost> self, MemberId to, Result<StoreCall::Reply> reply);
  static Async<Reply> answer_get(std::shared_ptr<StoreHost> self, MemberId to, std::string key, KeyTable::Value value);
  static Async<Reply> answer_barrier(Future<> passed);
  Async<> await_room(MemberId member) const;

  const Setup setup_;
  KeyTable keys_;
  BarrierTable barriers_;
  /// This task's calls that have no answer yet.
  std::size_t open_calls_ = 0;
  std::int64_t barrier_waits_ = 0;
};

}  // namespace coterie::detail
