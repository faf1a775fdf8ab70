#pragma once

#include <memory>
#include <optional>
#include <set>

#include "membership/event_queue.hpp"
#include "membership/link_table.hpp"

namespace coterie::detail {

/// The failure of the link between two live tasks, as `here` reports it. It names both, since either may be at fault.
Error link_failure(const DeviceName& here, const DeviceName& there, const std::string& reason);

/// Who is in a session's cluster, and the link to each. It owns the `View`, and turns each change of it into events.
/// Who decides on a change is up to the derived policy: the client in `ContextMembership`, and each end of a link in
/// `PeerMembership`. Used on the session's strand.
class Membership : public std::enable_shared_from_this<Membership>, protected LinkTable::Policy {
 public:
  class Listener : public LinkTable::Receiver {
   public:
    /// `view()` has changed. `gone` are the members that were live before, and are now lost or absent.
    virtual void on_view(std::span<const MemberId> gone) = 0;

   protected:
    ~Listener() = default;
  };

  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  virtual ~Membership() = default;

  /// Must be called first. `listener` is used until `close`.
  void start(LinkTable::Setup setup, Listener& listener);
  /// Fails all waits with `reason`, and gives the links for the caller to say goodbye on.
  Links close(const Error& reason);
  /// Throws the reason given to `close`.
  void check_open() const;

  MemberId self() const noexcept { return self_; }
  const DeviceName& own_task() const noexcept { return own_task_; }
  const ViewPtr& view() const noexcept { return view_; }
  LinkTable& links() const noexcept { return *links_; }
  /// Notified after each change of the view.
  Condition& changed() noexcept { return changed_; }
  Async<Event> next_event();
  /// Emits `Event::draining`, once for each member.
  void announce_draining(MemberId member);

  /// Null unless the member is lost or has left.
  virtual FailurePtr failure_of(MemberId member) const = 0;
  /// Sees to it that the member's loss will be noticed here.
  virtual void watch(MemberId member) = 0;
  /// Whether this task tells `member` of a rendezvous that was aborted here or, if not `made_here`, elsewhere.
  virtual bool relays_abort_to(MemberId member, bool made_here) const = 0;

  /// What names the member to other tasks; nothing if it has left.
  virtual std::optional<Contact> contact_of(MemberId member) const = 0;
  /// The member for the process that another task, `told_by`, has named. If that process has been replaced, the member
  /// is one for which `failure_of` gives a failure.
  virtual MemberId member_for(const Contact& contact, MemberId told_by, const View& before) = 0;
  /// The member in the task's place, once it is linked. Throws why the task is lost. Unless its `incarnation` is zero,
  /// only the process that `contact` names will do. With `rejoin`, the policy may take back a task that was lost.
  virtual Async<MemberId> reach(Contact contact, MemberId told_by, bool rejoin) = 0;

  /// A cancellable call to a member that has been reached, or to this one.
  template <class Call>
  Async<typename Call::Reply> call(MemberId to, Call request) {
    const auto self = shared_from_this();
    check_open();
    if (to == self_) {
      Reply reply = co_await listener_->on_call(to, std::move(request));
      co_return std::get<typename Call::Reply>(std::move(reply));
    }
    const std::shared_ptr<Link> link = links_->link_to(to);
    if (!link) throw explain_broken_link(to, "it broke");
    try {
      co_return co_await link->call(std::move(request));
    } catch (const Error& error) {
      throw error.code() == Code::cancelled || link->open() ? error : explain_broken_link(to, error.message());
    }
  }

 protected:
  Membership(MemberId self, DeviceName own_task) : self_(self), own_task_(std::move(own_task)) {}

  bool closed() const noexcept { return closed_.has_value(); }
  /// Makes `view` the present one, emits the events that lead to it, and tells the listener.
  void publish(ViewPtr view);
  /// Why `member` cannot be reached: the session's end or the member's loss if there is one, else a `link_failure`.
  Error explain_broken_link(MemberId member, const std::string& reason) const;
  /// False for a view that only completes the first one, as at the end of `Context::connect`.
  virtual bool announces_joiners() const noexcept { return true; }

 private:
  void emit_events(const View& before);

  const MemberId self_;
  const DeviceName own_task_;
  Listener* listener_ = nullptr;
  ViewPtr view_ = std::make_shared<const View>();
  std::shared_ptr<LinkTable> links_;
  EventQueue events_;
  std::set<MemberId> draining_;
  Condition changed_;
  std::optional<Error> closed_;
};

}  // namespace coterie::detail
