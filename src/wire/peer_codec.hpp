#pragma once

// Between the calls of servers' own sessions and their schema.

#include "wire/peer_requests.hpp"

#include "wire/wire.hpp"

#include <control.capnp.h>

namespace coterie::detail {

void write(wire::Worker::GreetParams::Builder to, const Greet& request);
void write(wire::Peer::EnrolParams::Builder to, const RegisterAddress& request);
void write(wire::Peer::GetStepIdsParams::Builder to, const GetStepIds& request);
void write(wire::Peer::AwaitLineupParams::Builder to, const AwaitGroupView& request);
void write(wire::Peer::WithdrawParams::Builder to, const Withdraw& request);

void write(wire::Worker::GreetResults::Builder to, const Greet::Reply& reply);
void write(wire::Peer::EnrolResults::Builder to, const RegisterAddress::Reply& reply);
void write(wire::Peer::GetStepIdsResults::Builder to, const GetStepIds::Reply& reply);
void write(wire::Peer::AwaitLineupResults::Builder to, const GroupView& reply);

// These throw an `Error` for what no peer of ours would send.
Greet read(wire::Worker::GreetParams::Reader from);
RegisterAddress read(wire::Peer::EnrolParams::Reader from);
GetStepIds read(wire::Peer::GetStepIdsParams::Reader from);
AwaitGroupView read(wire::Peer::AwaitLineupParams::Reader from);
Withdraw read(wire::Peer::WithdrawParams::Reader from);

Greet::Reply read(wire::Worker::GreetResults::Reader from);
RegisterAddress::Reply read(wire::Peer::EnrolResults::Reader from);
GetStepIds::Reply read(wire::Peer::GetStepIdsResults::Reader from);
GroupView read(wire::Peer::AwaitLineupResults::Reader from);

}  // namespace coterie::detail
