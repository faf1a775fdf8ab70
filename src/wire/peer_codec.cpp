#include "wire/peer_codec.hpp"

#include "cluster/address.hpp"

namespace coterie::detail {
namespace {

void write_contact(wire::Contact::Builder to, const Contact& contact) {
  to.setTask(to_wire(contact.task.str()));
  to.setAddress(to_wire(contact.address));
  to.setIncarnation(contact.incarnation);
}

Contact read_contact(wire::Contact::Reader from) {
  Contact contact{from_wire(from.getTask()), from_wire(from.getAddress()), from.getIncarnation()};
  const DeviceName& task = contact.task;
  if (!task.job() || !task.task() || task != DeviceName::of_task(*task.job(), *task.task())) {
    throw Error(Code::invalid_argument, "'" + task.str() + "' names no task");
  }
  if (!contact.address.empty()) Address::parse(contact.address);
  return contact;
}

void write_contacts(capnp::List<wire::Contact>::Builder to, const std::vector<Contact>& contacts) {
  for (unsigned i = 0; i < to.size(); ++i) write_contact(to[i], contacts[i]);
}

std::vector<Contact> read_contacts(capnp::List<wire::Contact>::Reader from) {
  std::vector<Contact> contacts;
  for (const auto contact : from) {
    contacts.push_back(read_contact(contact));
    if (contacts.size() > 1 && contacts[contacts.size() - 2].task >= contacts.back().task) {
      throw Error(Code::invalid_argument, "a list of tasks is out of order");
    }
  }
  return contacts;
}

}  // namespace

void write(wire::Worker::GreetParams::Builder to, const Greet& request) {
  write_contact(to.initFrom(), request.from);
  to.setTo(to_wire(request.to.str()));
  to.setIncarnation(request.incarnation);
  to.setRejoin(request.rejoin);
}

Greet read(wire::Worker::GreetParams::Reader from) {
  Greet request{read_contact(from.getFrom()), from_wire(from.getTo()), from.getIncarnation(), from.getRejoin()};
  if (request.from.address.empty() || request.from.incarnation == 0) {
    throw Error(Code::invalid_argument, "the caller does not say who it is");
  }
  return request;
}

void write(wire::Worker::GreetResults::Builder to, const Greet::Reply& reply) {
  to.setIncarnation(reply.incarnation);
  to.setAccepted(reply.accepted);
}

Greet::Reply read(wire::Worker::GreetResults::Reader from) { return {from.getIncarnation(), from.getAccepted()}; }

void write(wire::Peer::EnrolParams::Builder to, const RegisterAddress& request) {
  to.setTicket(request.ticket);
  write_contacts(to.initKnown(static_cast<unsigned>(request.known.size())), request.known);
}

RegisterAddress read(wire::Peer::EnrolParams::Reader from) {
  return {from.getTicket(), read_contacts(from.getKnown())};
}

void write(wire::Peer::EnrolResults::Builder to, const RegisterAddress::Reply& reply) {
  write_contacts(to.initContacts(static_cast<unsigned>(reply.contacts.size())), reply.contacts);
}

RegisterAddress::Reply read(wire::Peer::EnrolResults::Reader from) { return {read_contacts(from.getContacts())}; }

void write(wire::Peer::GetStepIdsParams::Builder to, const GetStepIds& request) {
  to.setTicket(request.ticket);
  to.setKeys(to_wire(request.keys));
  to.setDraw(request.draw);
}

GetStepIds read(wire::Peer::GetStepIdsParams::Reader from) {
  return {from.getTicket(), read_numbers<std::uint64_t>(from.getKeys()), from.getDraw()};
}

void write(wire::Peer::GetStepIdsResults::Builder to, const GetStepIds::Reply& reply) { to.setIds(to_wire(reply.ids)); }

GetStepIds::Reply read(wire::Peer::GetStepIdsResults::Reader from) { return {read_numbers<StepId>(from.getIds())}; }

void write(wire::Peer::AwaitLineupParams::Builder to, const AwaitGroupView& request) {
  to.setTicket(request.ticket);
  to.setGroup(to_wire(request.group));
  to.setGeneration(request.generation);
  to.setPrevious(request.previous);
  to.setMinSize(request.min_size);
  to.setList(request.list);
}

AwaitGroupView read(wire::Peer::AwaitLineupParams::Reader from) {
  return {from.getTicket(),   from_wire(from.getGroup()), from.getGeneration(),
          from.getPrevious(), from.getMinSize(),          from.getList()};
}

void write(wire::Peer::AwaitLineupResults::Builder to, const GroupView& reply) {
  to.setGeneration(reply.generation);
  to.setId(reply.id);
  write_contacts(to.initMembers(static_cast<unsigned>(reply.members.size())), reply.members);
}

GroupView read(wire::Peer::AwaitLineupResults::Reader from) {
  GroupView view{from.getGeneration(), from.getId(), read_contacts(from.getMembers())};
  if (view.id == 0 || view.members.empty()) throw Error(Code::invalid_argument, "a lineup is empty");
  return view;
}

void write(wire::Peer::WithdrawParams::Builder to, const Withdraw& request) { to.setTicket(request.ticket); }

Withdraw read(wire::Peer::WithdrawParams::Reader from) { return {from.getTicket()}; }

}  // namespace coterie::detail
