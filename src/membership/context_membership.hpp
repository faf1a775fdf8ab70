#pragma once

#include <functional>
#include <map>

#include "membership/membership.hpp"

namespace coterie::detail {

/// Membership in a context, where the client decides: every task applies the views that the client publishes.
///
/// Workers dial each other on first use. A link between two workers that breaks does not make either lost. The worker
/// asks the client for a `reset`, and drops its messages for the other until then.
class ContextMembership final : public Membership {
 public:
  /// A link between the client and a worker has broken. The code is `deadline_exceeded` if the other end fell silent.
  using OnClientLinkBroken = std::function<void(MemberId other, const Error& cause)>;

  /// Throws `invalid_argument` if `view` has no member `self`.
  ContextMembership(const ContextSettings& settings, MemberId self, ViewPtr view, OnClientLinkBroken on_broken);

  /// Throws `invalid_argument` if the view leaves this task out.
  void apply(ViewPtr view);
  /// Takes a link that another worker has dialled. False if that worker should try again.
  bool attach(const Attach& request, std::shared_ptr<Link> link);
  /// Forgets the link to another worker. The next one will have that `generation`.
  void reset(MemberId member, std::uint64_t generation);

  FailurePtr failure_of(MemberId member) const override;
  /// The client tells every task of each loss.
  void watch(MemberId /*member*/) override {}
  /// A worker tells the client, which tells everyone, so workers need no links for it.
  bool relays_abort_to(MemberId member, bool made_here) const override {
    return self() == client_member || (made_here && member == client_member);
  }
  /// Member ids are the same on every task, so a contact's incarnation is its member's id plus one.
  std::optional<Contact> contact_of(MemberId member) const override;
  MemberId member_for(const Contact& contact, MemberId /*told_by*/, const View& /*before*/) override {
    return static_cast<MemberId>(contact.incarnation - 1);
  }
  Async<MemberId> reach(Contact contact, MemberId told_by, bool rejoin) override;

 private:
  struct WorkerLink {
    std::uint64_t generation = 0;
    bool awaits_reset = false;
    /// Before the next dial. Without it, a dial that is refused at once and its reset would repeat in a tight loop.
    Duration backoff{};
  };

  bool accepts_messages(MemberId member) const override;
  std::optional<LinkTable::Target> target_of(MemberId member) const override;
  Async<> open(LinkTable::Dial dial, std::shared_ptr<Link> link) override;
  void on_established(MemberId member) override { worker_links_[member].backoff = {}; }
  void on_broken(MemberId member, const Error& cause, bool was_linked) override;
  LinkTable::Heartbeat heartbeat_for(MemberId member) const override;
  bool announces_joiners() const noexcept override { return view()->updates != 0; }

  WorkerLink state_of(MemberId member) const;
  void remember_departure(const View::Member& member, const View& now);

  const std::uint64_t context_;
  const OnClientLinkBroken on_client_link_broken_;
  std::map<MemberId, WorkerLink> worker_links_;
  /// Of the members that are lost, and of the latest to have left.
  std::map<MemberId, FailurePtr> failures_;
};

}  // namespace coterie::detail
