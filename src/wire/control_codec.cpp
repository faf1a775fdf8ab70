#include "wire/control_codec.hpp"

namespace coterie::detail {
namespace {

template <class Builder>
void write_device_types(Builder to, const DeviceTypes& types) {
  auto list = to.initDeviceTypes(static_cast<unsigned>(types.size()));
  for (unsigned i = 0; i < list.size(); ++i) list.set(i, to_wire(types[i]));
}

template <class Reader>
DeviceTypes read_device_types(Reader from) {
  if (from.getDeviceTypes().size() + from.getDevices() > 0xffffU)
    throw Error(Code::invalid_argument, "a task has too many devices");
  DeviceTypes types;
  for (const auto type : from.getDeviceTypes())
    types.push_back(DeviceName().with_device(from_wire(type), 0).type().value_or(""));
  return types;
}

void write_view(wire::View::Builder to, const View& view) {
  to.setRevision(view.revision);
  to.setNextMember(view.next_member);
  auto members = to.initMembers(static_cast<unsigned>(view.members.size()));
  for (unsigned i = 0; i < members.size(); ++i) {
    const View::Member& member = view.members[i];
    members[i].setId(member.id);
    members[i].setTask(to_wire(member.task.str()));
    members[i].setAddress(to_wire(member.address));
    members[i].setDevices(member.devices);
    write_device_types(members[i], member.device_types);
    if (member.lost) write_error(members[i].initLost(), *member.lost);
  }
}

ViewPtr read_view(wire::View::Reader from) {
  View view{.revision = from.getRevision(), .next_member = from.getNextMember()};
  for (const auto member : from.getMembers()) {
    const bool in_order =
        view.members.empty() ? member.getId() == client_member : member.getId() > view.members.back().id;
    if (!in_order || member.getId() >= view.next_member) {
      throw Error(Code::invalid_argument, "a view's members are out of order");
    }
    view.members.push_back({.id = member.getId(),
                            .task = from_wire(member.getTask()),
                            .address = from_wire(member.getAddress()),
                            .devices = member.getDevices(),
                            .device_types = read_device_types(member)});
    if (member.hasLost()) view.members.back().lost = read_error(member.getLost());
  }
  if (view.members.empty()) throw Error(Code::invalid_argument, "a view has no members");
  return std::make_shared<const View>(std::move(view));
}

}  // namespace

void write(wire::Worker::CreateContextParams::Builder to, const CreateContext& request) {
  auto settings = to.initTerms();
  settings.setContext(request.settings.context);
  settings.setKeepAliveSeconds(request.settings.keep_alive.count());
  settings.setPeerTimeoutSeconds(request.settings.peer_timeout.count());
  settings.setThrottleOps(request.settings.limits.throttle_ops);
  settings.setThrottleBytes(request.settings.limits.throttle_bytes);
  settings.setChannelBytes(request.settings.limits.channel_bytes);
  settings.setPeerBytes(request.settings.limits.peer_bytes);
  settings.setPeerChannels(request.settings.limits.peer_channels);
  settings.setTransport(static_cast<std::uint8_t>(request.settings.transport));
  to.setMember(request.member);
  to.setAttempt(request.attempt);
  write_view(to.initView(), *request.view);
}

CreateContext read(wire::Worker::CreateContextParams::Reader from) {
  const auto settings = from.getTerms();
  return {.settings = {.context = settings.getContext(),
                       .keep_alive = Duration(settings.getKeepAliveSeconds()),
                       .peer_timeout = Duration(settings.getPeerTimeoutSeconds()),
                       .limits = {.throttle_ops = settings.getThrottleOps(),
                                  .throttle_bytes = settings.getThrottleBytes(),
                                  .channel_bytes = settings.getChannelBytes(),
                                  .peer_bytes = settings.getPeerBytes(),
                                  .peer_channels = settings.getPeerChannels()},
                       .transport = Transport{settings.getTransport()}},
          .member = from.getMember(),
          .attempt = from.getAttempt(),
          .view = read_view(from.getView())};
}

void write(wire::Worker::CreateContextResults::Builder to, const CreateContext::Reply& reply) {
  to.setIncarnation(reply.incarnation);
  to.setHost(to_wire(reply.host));
  to.setDevices(reply.devices);
  write_device_types(to, reply.device_types);
  to.setFrameBytes(reply.frame_bytes);
  to.setFunctionOps(reply.function_ops);
  auto ops = to.initOps(static_cast<unsigned>(reply.ops.size()));
  for (unsigned i = 0; i < ops.size(); ++i) {
    ops[i].setName(to_wire(reply.ops[i].name));
    ops[i].setMinInputs(reply.ops[i].min_inputs);
    ops[i].setMaxInputs(reply.ops[i].max_inputs);
    ops[i].setOutputs(reply.ops[i].outputs);
    ops[i].setDevice(reply.ops[i].device);
  }
}

CreateContext::Reply read(wire::Worker::CreateContextResults::Reader from) {
  CreateContext::Reply reply{.incarnation = from.getIncarnation(),
                             .host = from_wire(from.getHost()),
                             .devices = from.getDevices(),
                             .device_types = read_device_types(from)};
  // Both are zero from a server that has no quotas.
  if (from.getFrameBytes() != 0) reply.frame_bytes = std::max<std::uint64_t>(from.getFrameBytes(), batch_reserve);
  if (from.getFunctionOps() != 0) reply.function_ops = from.getFunctionOps();
  for (const auto op : from.getOps()) {
    reply.ops.push_back(
        {from_wire(op.getName()), op.getMinInputs(), op.getMaxInputs(), op.getOutputs(), op.getDevice()});
  }
  return reply;
}

void write(wire::Worker::AttachParams::Builder to, const Attach& request) {
  to.setContext(request.context);
  to.setFrom(request.from);
  to.setTo(request.to);
  to.setGeneration(request.generation);
}

Attach read(wire::Worker::AttachParams::Reader from) {
  return {from.getContext(), from.getFrom(), from.getTo(), from.getGeneration()};
}

void write(wire::Worker::AttachResults::Builder to, const Attach::Reply& reply) { to.setAccepted(reply.accepted); }

Attach::Reply read(wire::Worker::AttachResults::Reader from) { return {from.getAccepted()}; }

void write(wire::Worker::ExplainParams::Builder to, const Explain& request) {
  to.setContext(request.context);
  to.setMember(request.member);
  to.setIncarnation(request.incarnation);
}

Explain read(wire::Worker::ExplainParams::Reader from) {
  return {from.getContext(), from.getMember(), from.getIncarnation()};
}

void write(wire::Lease::UpdateParams::Builder to, const UpdateView& request) {
  write_view(to.initView(), *request.view);
}

UpdateView read(wire::Lease::UpdateParams::Reader from) { return {read_view(from.getView())}; }

void write_stats(wire::Stats::Builder stats, const Stats& reply) {
  stats.setHandles(reply.handles);
  stats.setBytes(reply.bytes);
  stats.setBufferedBytes(reply.buffered_bytes);
  stats.setContexts(reply.contexts);
  stats.setPendingOps(reply.pending_ops);
  stats.setChannels(reply.channels);
  stats.setLinks(reply.links);
  stats.setAllocatedBytes(reply.allocated_bytes);
  stats.setSentBytes(reply.sent_bytes);
  stats.setReceivedBytes(reply.received_bytes);
  stats.setResources(reply.resources);
  stats.setFunctions(reply.functions);
  stats.setSteps(reply.steps);
  stats.setBatches(reply.batches);
  stats.setSharedMemoryLinks(reply.shared_memory_links);
}

Stats read_stats(wire::Stats::Reader stats) {
  return {.handles = stats.getHandles(),
          .bytes = stats.getBytes(),
          .buffered_bytes = stats.getBufferedBytes(),
          .contexts = stats.getContexts(),
          .pending_ops = stats.getPendingOps(),
          .channels = stats.getChannels(),
          .resources = stats.getResources(),
          .functions = stats.getFunctions(),
          .steps = stats.getSteps(),
          .links = stats.getLinks(),
          .allocated_bytes = stats.getAllocatedBytes(),
          .sent_bytes = stats.getSentBytes(),
          .received_bytes = stats.getReceivedBytes(),
          .batches = stats.getBatches(),
          .shared_memory_links = stats.getSharedMemoryLinks()};
}

}  // namespace coterie::detail
