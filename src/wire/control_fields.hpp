#pragma once

// The fields of each struct of the control plane, in the order of their numbers in schemas/control.capnp. Each list
// makes both the writer and the reader (control_codec.cpp).

#include <algorithm>
#include <cmath>
#include <tuple>

#include "cluster/address.hpp"
#include "wire/requests.hpp"
#include "wire/traits.hpp"

namespace coterie::detail {

template <class T>
  requires std::is_empty_v<T>
auto members(T& /*empty*/) {
  return std::tie();
}

auto members(Is<View::Member> auto& m) { return std::tie(m.id, m.task, m.address, m.devices, m.lost, m.device_types); }
auto members(Is<View> auto& m) { return std::tie(m.next_member, m.members, m.updates); }
auto members(Is<ViewDelta::DeviceCount> auto& m) { return std::tie(m.first, m.last, m.devices); }
auto members(Is<ViewDelta> auto& m) {
  return std::tie(m.next_member, m.updates, m.changed, m.removed, m.device_counts);
}
auto members(Is<UpdateView> auto& m) { return std::tie(m.delta); }

auto members(Is<ContextSettings> auto& m) {
  return std::tie(m.context, m.keep_alive, m.peer_timeout, m.limits.throttle_ops, m.limits.throttle_bytes,
                  m.limits.channel_bytes, m.limits.peer_bytes, m.limits.peer_channels, m.transport);
}
auto members(Is<OpSignature> auto& m) {
  return std::tie(m.name, m.min_inputs, m.max_inputs, m.outputs, m.device, m.signature);
}
auto members(Is<CreateContext> auto& m) { return std::tie(m.settings, m.member, m.attempt, m.view); }
auto members(Is<CreateContext::Reply> auto& m) {
  return std::tie(m.incarnation, m.host, m.devices, m.ops, m.device_types, m.frame_bytes, m.function_ops, m.threads);
}
auto members(Is<Attach> auto& m) { return std::tie(m.context, m.from, m.to, m.generation); }
auto members(Is<Attach::Reply> auto& m) { return std::tie(m.accepted); }
auto members(Is<ResetLink> auto& m) { return std::tie(m.peer, m.generation, m.reason); }
auto members(Is<Explain> auto& m) { return std::tie(m.context, m.member, m.incarnation); }

auto members(Is<Stats> auto& m) {
  return std::tie(m.handles, m.bytes, m.buffered_bytes, m.contexts, m.pending_ops, m.channels, m.resources, m.functions,
                  m.steps, m.links, m.allocated_bytes, m.sent_bytes, m.received_bytes, m.batches, m.shared_memory_links,
                  m.ended_step_runs, m.lent_bytes);
}
auto members(Is<LinkStatus> auto& m) { return std::tie(m.peer, m.context, m.transport, m.encrypted, m.unsent_bytes); }
auto members(Is<Wait> auto& m) { return std::tie(m.kind, m.what, m.context, m.step, m.awaited, m.waited); }
auto members(Is<GetStatus> auto& m) { return std::tie(m.waits); }
auto members(Is<TaskStatus> auto& m) {
  return std::tie(m.version, m.uptime, m.stats, m.links, m.waits, m.unlisted_waits);
}
auto members(Is<Tracing> auto& m) { return std::tie(m.action, m.capacity, m.step); }
auto members(Is<Tracing::Reply> auto& m) { return std::tie(m.now, m.records, m.names, m.dropped, m.more, m.host); }

auto members(Is<Contact> auto& m) { return std::tie(m.task, m.address, m.incarnation); }
auto members(Is<Greet> auto& m) {
  return std::tie(m.from, m.to, m.incarnation, m.rejoin, m.timeout, m.source, m.any_order);
}
auto members(Is<Greet::Reply> auto& m) { return std::tie(m.incarnation, m.accepted, m.timeout, m.instead); }
auto members(Is<RegisterAddress> auto& m) { return std::tie(m.known); }
auto members(Is<RegisterAddress::Reply> auto& m) { return std::tie(m.contacts); }
auto members(Is<GetStepIds> auto& m) { return std::tie(m.keys, m.draw); }
auto members(Is<GetStepIds::Reply> auto& m) { return std::tie(m.ids); }
auto members(Is<AwaitGroupView> auto& m) {
  return std::tie(m.group, m.generation, m.previous, m.min_size, m.list, m.updates, m.closed, m.site, m.tree);
}
auto members(Is<Site> auto& m) { return std::tie(m.locality, m.shares_memory); }
auto members(Is<GroupView> auto& m) { return std::tie(m.generation, m.id, m.members, m.sites, m.tree); }

auto members(Is<StoreCall> auto& m) {
  return std::tie(m.action, m.key, m.value, m.expected, m.number, m.ephemeral, m.tasks);
}
auto members(Is<StoreCall::Reply> auto& m) { return std::tie(m.found, m.value, m.number, m.names); }

auto members(Is<Drain> auto& m) { return std::tie(m.finished); }
auto members(Is<Listing> auto& m) { return std::tie(m.job, m.address, m.incarnation); }
auto members(Is<Enlist> auto& m) { return std::tie(m.worker); }
auto members(Is<ListWorkers> auto& m) { return std::tie(m.version); }
auto members(Is<ListWorkers::Reply> auto& m) { return std::tie(m.version, m.workers); }

// The reader calls `validate` on each value that has one. It throws for what Coterie itself never sends, or repairs it.

inline void expect_valid(bool holds, const char* otherwise) {
  if (!holds) throw Error(Code::invalid_argument, otherwise);
}

inline void validate_devices(std::uint16_t cpus, DeviceTypes& types) {
  expect_valid(cpus + types.size() <= 0xffffU, "a task has too many devices");
  for (std::string& type : types) type = DeviceName().with_device(type, 0).type().value_or("");
}

inline void validate_ids(const std::vector<View::Member>& list, MemberId next_member) {
  const bool sorted = std::ranges::adjacent_find(list, std::greater_equal(), &View::Member::id) == list.end();
  expect_valid(sorted && (list.empty() || list.back().id < next_member), "a view's members are out of order");
}

inline void validate_seconds(Duration& time) {
  if (!std::isfinite(time.count()) || time.count() < 0) time = {};
}

inline void validate(View::Member& member) { validate_devices(member.devices, member.device_types); }
inline void validate(ViewDelta& delta) { validate_ids(delta.changed, delta.next_member); }
inline void validate(View& view) {
  expect_valid(!view.members.empty() && view.members[0].id == client_member, "a view has no client");
  validate_ids(view.members, view.next_member);
}
inline void validate(CreateContext::Reply& reply) {
  validate_devices(reply.devices, reply.device_types);
  reply.frame_bytes = std::max<std::uint64_t>(reply.frame_bytes, batch_reserve);
  reply.threads = std::max(reply.threads, 1U);
}

inline void validate(LinkStatus& link) {
  if (link.transport != Transport::shared_memory) link.transport = Transport::tcp;
}
inline void validate(Wait& wait) { validate_seconds(wait.waited); }
inline void validate(TaskStatus& status) {
  validate_seconds(status.uptime);
  expect_valid(std::max(status.links.size(), status.waits.size()) <= 65'536, "it lists too many links or waits");
}
inline void validate(Tracing::Reply& reply) {
  for (const TraceRecord& record : reply.records)
    expect_valid(record.name < reply.names.size(), "an event of a trace has no name");
}

inline void validate(Contact& contact) {
  const DeviceName& task = contact.task;
  if (!task.job() || !task.task() || task != DeviceName::of_task(*task.job(), *task.task()))
    throw Error(Code::invalid_argument, "'" + task.str() + "' names no task");
  if (!contact.address.empty()) Address::parse(contact.address);
}
inline void validate(std::vector<Contact>& list) {
  for (std::size_t i = 1; i < list.size(); ++i)
    expect_valid(list[i - 1].task < list[i].task, "a list of tasks is out of order");
}
inline void validate(Greet& greet) {
  expect_valid(!greet.from.address.empty() && greet.from.incarnation != 0, "the caller does not say who it is");
  validate_seconds(greet.timeout);
  if (!greet.source.empty()) Address::parse(Address{greet.source, 1}.str());
}
inline void validate(Greet::Reply& reply) {
  validate_seconds(reply.timeout);
  expect_valid(reply.instead.empty() || !reply.instead.front().address.empty(), "the callee has no address");
}
inline void validate(Listing& worker) {
  DeviceName::of_task(worker.job, 0);
  expect_valid(worker.job != "client", "a worker cannot be of job 'client'");
  expect_valid(worker.job.size() + worker.address.size() <= 384, "a worker's job or address is too long");
  expect_valid(Address::parse(worker.address).port != 0, "a worker has port 0");
}

inline void validate(GroupView& view) {
  expect_valid((view.id & named_group_bit) != 0 && !view.members.empty(), "a group has no id or no members");
  expect_valid(view.sites.size() == view.members.size(), "a group has more or fewer sites than members");
}

}  // namespace coterie::detail
