# The control plane. src/wire/requests.hpp says what the fields mean. A call that fails sets `error`, which
# keeps the code and the task that an RPC exception would lose.
@0xc57e90d2a41b8f36;

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("coterie::wire");

using import "common.capnp".Error;

interface Worker {
  # The bootstrap capability of every connection that a server accepts.

  createContext @0 (terms :Terms, member :UInt32, attempt :UInt32, view :View)
      -> (error :Error, lease :Lease, incarnation :UInt64, host :Text, devices :UInt16, ops :List(OpSignature),
          deviceTypes :List(Text), frameBytes :UInt64, functionOps :UInt64);
  attach @1 (context :UInt64, from :UInt32, to :UInt32, generation :UInt64) -> (error :Error, accepted :Bool);
  explain @2 (context :UInt64, member :UInt32, incarnation :UInt64) -> (error :Error);
  greet @3 (from :Contact, to :Text, incarnation :UInt64, rejoin :Bool, caller :Peer)
      -> (error :Error, incarnation :UInt64, accepted :Bool, callee :Peer);
  status @4 (waits :Bool)
      -> (error :Error, version :Text, uptimeSeconds :Float64, stats :Stats, links :List(LinkStatus),
          waits :List(Wait), unlistedWaits :UInt64);
}

interface Lease {
  # One context's hold on one task.

  keepAlive @0 () -> (error :Error);
  update @1 (view :View) -> (error :Error);
  stats @2 () -> (error :Error, stats :Stats);
  close @3 () -> (error :Error);
  trace @4 (action :UInt8, capacity :UInt64, hasStep :Bool, step :UInt64)
      -> (error :Error, now :Int64, marks :List(Mark), names :List(Text), dropped :UInt64, more :Bool);
}

struct Terms {
  context @0 :UInt64;
  keepAliveSeconds @1 :Float64;
  peerTimeoutSeconds @2 :Float64;
  throttleOps @3 :UInt64;
  throttleBytes @4 :UInt64;
  channelBytes @5 :UInt64;
  peerBytes @6 :UInt64;
  peerChannels @7 :UInt64;
  transport @8 :UInt8;
}

struct View {
  revision @0 :UInt64;
  nextMember @1 :UInt32;
  members @2 :List(Member);

  struct Member {
    id @0 :UInt32;
    task @1 :Text;
    address @2 :Text;
    devices @3 :UInt16;
    lost @4 :Error;
    deviceTypes @5 :List(Text);
  }
}

struct OpSignature {
  name @0 :Text;
  minInputs @1 :UInt32;
  maxInputs @2 :UInt32;
  outputs @3 :UInt32;
  device @4 :UInt16;
}

struct Stats {
  handles @0 :UInt64;
  bytes @1 :UInt64;
  bufferedBytes @2 :UInt64;
  contexts @3 :UInt64;
  pendingOps @4 :UInt64;
  channels @5 :UInt64;
  links @6 :UInt64;
  allocatedBytes @7 :UInt64;
  sentBytes @8 :UInt64;
  receivedBytes @9 :UInt64;
  resources @10 :UInt64;
  functions @11 :UInt64;
  steps @12 :UInt64;
  batches @13 :UInt64;
  sharedMemoryLinks @14 :UInt64;
}

struct LinkStatus {
  peer @0 :Text;
  context @1 :UInt64;
  sharedMemory @2 :Bool;
  encrypted @3 :Bool;
  unsentBytes @4 :UInt64;
}

struct Wait {
  kind @0 :UInt8;
  what @1 :Text;
  context @2 :UInt64;
  hasStep @3 :Bool;
  step @4 :UInt64;
  awaited @5 :List(Text);
  seconds @6 :Float64;
}

struct Mark {
  # src/wire/trace_messages.hpp says what the fields mean.
  start @0 :Int64;
  end @1 :Int64;
  step @2 :UInt64;
  id @3 :UInt64;
  bytes @4 :UInt64;
  name @5 :UInt32;
  peer @6 :UInt32;
  device @7 :UInt16;
  kind @8 :UInt8;
  failed @9 :Bool;
}

# Between servers' own sessions. src/wire/peer_requests.hpp says what the fields mean.

interface Peer {
  enrol @0 (ticket :UInt64, known :List(Contact)) -> (error :Error, contacts :List(Contact));
  getStepIds @1 (ticket :UInt64, keys :List(UInt64), draw :Bool) -> (error :Error, ids :List(UInt64));
  awaitLineup @2 (ticket :UInt64, group :Text, generation :UInt64, previous :UInt64, minSize :UInt32, list :UInt64)
      -> (error :Error, generation :UInt64, id :UInt64, members :List(Contact));
  withdraw @3 (ticket :UInt64) -> (error :Error);
}

struct Contact {
  task @0 :Text;
  address @1 :Text;
  incarnation @2 :UInt64;
}
