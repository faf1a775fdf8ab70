#include "wire/monitoring_codec.hpp"

#include <cmath>

namespace coterie::detail {
namespace {

Duration read_seconds(double seconds) { return Duration(std::isfinite(seconds) && seconds > 0 ? seconds : 0); }

}  // namespace

void write(wire::Worker::StatusParams::Builder to, const GetStatus& request) { to.setWaits(request.waits); }

GetStatus read(wire::Worker::StatusParams::Reader from) { return {from.getWaits()}; }

void write(wire::Worker::StatusResults::Builder to, const TaskStatus& reply) {
  to.setVersion(to_wire(reply.version));
  to.setUptimeSeconds(reply.uptime.count());
  write_stats(to.initStats(), reply.stats);
  auto links = to.initLinks(static_cast<unsigned>(reply.links.size()));
  for (unsigned i = 0; i < links.size(); ++i) {
    const LinkStatus& link = reply.links[i];
    links[i].setPeer(to_wire(link.peer.str()));
    links[i].setContext(link.context);
    links[i].setSharedMemory(link.transport == Transport::shared_memory);
    links[i].setEncrypted(link.encrypted);
    links[i].setUnsentBytes(link.unsent_bytes);
  }
  auto waits = to.initWaits(static_cast<unsigned>(reply.waits.size()));
  for (unsigned i = 0; i < waits.size(); ++i) {
    const Wait& wait = reply.waits[i];
    waits[i].setKind(static_cast<std::uint8_t>(wait.kind));
    waits[i].setWhat(to_wire(wait.what));
    waits[i].setContext(wait.context);
    waits[i].setHasStep(wait.step.has_value());
    waits[i].setStep(wait.step.value_or(0));
    waits[i].setSeconds(wait.waited.count());
    auto awaited = waits[i].initAwaited(static_cast<unsigned>(wait.awaited.size()));
    for (unsigned k = 0; k < awaited.size(); ++k) awaited.set(k, to_wire(wait.awaited[k].str()));
  }
  to.setUnlistedWaits(reply.unlisted_waits);
}

TaskStatus read(wire::Worker::StatusResults::Reader from) {
  TaskStatus status{.version = from_wire(from.getVersion()),
                    .uptime = read_seconds(from.getUptimeSeconds()),
                    .stats = read_stats(from.getStats()),
                    .unlisted_waits = from.getUnlistedWaits()};
  constexpr unsigned longest_list = 65'536;
  if (std::max(from.getLinks().size(), from.getWaits().size()) > longest_list)
    throw Error(Code::data_loss, "it lists too many links or waits");
  for (const auto link : from.getLinks()) {
    status.links.push_back({from_wire(link.getPeer()), link.getContext(),
                            link.getSharedMemory() ? Transport::shared_memory : Transport::tcp, link.getEncrypted(),
                            link.getUnsentBytes()});
  }
  for (const auto wait : from.getWaits()) {
    Wait& read = status.waits.emplace_back(Wait{.kind = Wait::Kind{wait.getKind()},
                                                .what = from_wire(wait.getWhat()),
                                                .context = wait.getContext(),
                                                .waited = read_seconds(wait.getSeconds())});
    if (wait.getHasStep()) read.step = wait.getStep();
    for (const auto task : wait.getAwaited()) read.awaited.emplace_back(from_wire(task));
  }
  return status;
}

void write(wire::Lease::TraceParams::Builder to, const Tracing& request) {
  to.setAction(static_cast<std::uint8_t>(request.action));
  to.setCapacity(request.capacity);
  to.setHasStep(request.step.has_value());
  to.setStep(request.step.value_or(0));
}

Tracing read(wire::Lease::TraceParams::Reader from) {
  return {Tracing::Action{from.getAction()}, from.getCapacity(),
          from.getHasStep() ? std::optional(from.getStep()) : std::nullopt};
}

void write(wire::Lease::TraceResults::Builder to, const Tracing::Reply& reply) {
  to.setNow(reply.now);
  to.setDropped(reply.dropped);
  to.setMore(reply.more);
  auto names = to.initNames(static_cast<unsigned>(reply.names.size()));
  for (unsigned i = 0; i < names.size(); ++i) names.set(i, to_wire(reply.names[i]));
  auto marks = to.initMarks(static_cast<unsigned>(reply.marks.size()));
  for (unsigned i = 0; i < marks.size(); ++i) {
    const TraceRecord& mark = reply.marks[i];
    auto written = marks[i];
    written.setStart(mark.start);
    written.setEnd(mark.end);
    written.setStep(mark.step);
    written.setId(mark.id);
    written.setBytes(mark.bytes);
    written.setName(mark.name);
    written.setPeer(mark.peer);
    written.setDevice(mark.device);
    written.setKind(static_cast<std::uint8_t>(mark.kind));
    written.setFailed(mark.failed);
  }
}

Tracing::Reply read(wire::Lease::TraceResults::Reader from) {
  Tracing::Reply reply{.now = from.getNow(), .dropped = from.getDropped(), .more = from.getMore()};
  for (const auto name : from.getNames()) reply.names.push_back(from_wire(name));
  for (const auto mark : from.getMarks()) {
    if (mark.getName() >= reply.names.size()) throw Error(Code::data_loss, "an event of a trace has no name");
    reply.marks.push_back({mark.getStart(), mark.getEnd(), mark.getStep(), mark.getId(), mark.getBytes(),
                           mark.getName(), mark.getPeer(), mark.getDevice(), TraceRecord::Kind{mark.getKind()},
                           mark.getFailed()});
  }
  return reply;
}

}  // namespace coterie::detail
