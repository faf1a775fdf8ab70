# The control plane. The structs of the same names in src/wire/ say what the fields mean.
#
# src/wire/control_fields.hpp lists each struct's members in the order of the numbers here, so append a new field to
# both. Within a protocol version, never renumber, retype or remove a field. A list marked "optional" has at most one
# element.
@0xc57e90d2a41b8f36;

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("coterie::wire");

struct Message {
  call @0 :UInt64;
  union {
    request @1 :Request;
    reply @2 :Reply;
    error @3 :Error;
    cancellation @4 :Void;
  }
}

struct Request {
  # In the order of the variant `Request`.
  union {
    createContext @0 :CreateContext;
    attach @1 :Attach;
    explain @2 :Explain;
    keepAlive @3 :Empty;
    updateView @4 :UpdateView;
    getStats @5 :Empty;
    closeContext @6 :Empty;
    greet @7 :Greet;
    registerAddress @8 :RegisterAddress;
    getStepIds @9 :GetStepIds;
    awaitGroupView @10 :AwaitGroupView;
    ping @11 :Empty;
    getStatus @12 :GetStatus;
    tracing @13 :Tracing;
    resetLink @14 :ResetLink;
    retire @15 :Empty;
    store @16 :StoreCall;
    drain @17 :Drain;
    enlist @18 :Enlist;
    listWorkers @19 :ListWorkers;
  }
}

struct Reply {
  # In the order of the variant `Reply`.
  union {
    done @0 :Empty;
    createContext @1 :CreateContextReply;
    attach @2 :AttachReply;
    stats @3 :Stats;
    greet @4 :GreetReply;
    registerAddress @5 :RegisterAddressReply;
    getStepIds @6 :GetStepIdsReply;
    groupView @7 :GroupView;
    status @8 :TaskStatus;
    tracing @9 :TracingReply;
    store @10 :StoreReply;
    listWorkers @11 :ListWorkersReply;
  }
}

struct Empty {}

struct Error {
  # An unknown code is read as `unknown`.
  code @0 :UInt8;
  message @1 :Text;
  task @2 :Text;
  op @3 :Text;
}

# Contexts.

struct Member {
  id @0 :UInt32;
  task @1 :Text;
  address @2 :Text;
  devices @3 :UInt16;
  lost @4 :List(Error);  # optional
  deviceTypes @5 :List(Text);
}

struct View {
  nextMember @0 :UInt32;
  members @1 :List(Member);
  updates @2 :UInt64;
}

struct DeviceCount {
  first @0 :UInt32;
  last @1 :UInt32;
  devices @2 :UInt16;
}

struct ViewDelta {
  nextMember @0 :UInt32;
  updates @1 :UInt64;
  changed @2 :List(Member);
  removed @3 :List(UInt32);
  deviceCounts @4 :List(DeviceCount);
}

struct UpdateView {
  delta @0 :ViewDelta;
}

struct ContextSettings {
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

struct OpSignature {
  name @0 :Text;
  minInputs @1 :UInt32;
  maxInputs @2 :UInt32;
  outputs @3 :UInt32;
  device @4 :UInt16;
  signature @5 :List(Text);  # optional
}

struct CreateContext {
  settings @0 :ContextSettings;
  member @1 :UInt32;
  attempt @2 :UInt32;
  view @3 :View;
}

struct CreateContextReply {
  incarnation @0 :UInt64;
  host @1 :Text;
  devices @2 :UInt16;
  ops @3 :List(OpSignature);
  deviceTypes @4 :List(Text);
  frameBytes @5 :UInt64;
  functionOps @6 :UInt64;
  threads @7 :UInt32;
}

struct Attach {
  context @0 :UInt64;
  from @1 :UInt32;
  to @2 :UInt32;
  generation @3 :UInt64;
}

struct AttachReply {
  accepted @0 :Bool;
}

struct ResetLink {
  peer @0 :UInt32;
  generation @1 :UInt64;
  reason @2 :Text;
}

struct Explain {
  context @0 :UInt64;
  member @1 :UInt32;
  incarnation @2 :UInt64;
}

# Monitoring.

struct Stats {
  handles @0 :UInt64;
  bytes @1 :UInt64;
  bufferedBytes @2 :UInt64;
  contexts @3 :UInt64;
  pendingOps @4 :UInt64;
  channels @5 :UInt64;
  resources @6 :UInt64;
  functions @7 :UInt64;
  steps @8 :UInt64;
  links @9 :UInt64;
  allocatedBytes @10 :UInt64;
  sentBytes @11 :UInt64;
  receivedBytes @12 :UInt64;
  batches @13 :UInt64;
  sharedMemoryLinks @14 :UInt64;
  endedStepRuns @15 :UInt64;
  lentBytes @16 :UInt64;
}

struct LinkStatus {
  peer @0 :Text;
  context @1 :UInt64;
  transport @2 :UInt8;
  encrypted @3 :Bool;
  unsentBytes @4 :UInt64;
}

struct Wait {
  kind @0 :UInt8;
  what @1 :Text;
  context @2 :UInt64;
  step @3 :List(UInt64);  # optional
  awaited @4 :List(Text);
  waitedSeconds @5 :Float64;
}

struct GetStatus {
  waits @0 :Bool;
}

struct TaskStatus {
  version @0 :Text;
  uptimeSeconds @1 :Float64;
  stats @2 :Stats;
  links @3 :List(LinkStatus);
  waits @4 :List(Wait);
  unlistedWaits @5 :UInt64;
}

struct TraceRecord {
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

struct Tracing {
  action @0 :UInt8;
  capacity @1 :UInt64;
  step @2 :List(UInt64);  # optional
}

struct TracingReply {
  now @0 :Int64;
  records @1 :List(TraceRecord);
  names @2 :List(Text);
  dropped @3 :UInt64;
  more @4 :Bool;
  host @5 :Text;
}

# Peers and groups.

struct Contact {
  task @0 :Text;
  address @1 :Text;
  incarnation @2 :UInt64;
}

struct Greet {
  from @0 :Contact;
  to @1 :Text;
  incarnation @2 :UInt64;
  rejoin @3 :Bool;
  timeoutSeconds @4 :Float64;
  source @5 :Text;
  anyOrder @6 :Bool;
}

struct GreetReply {
  incarnation @0 :UInt64;
  accepted @1 :Bool;
  timeoutSeconds @2 :Float64;
  instead @3 :List(Contact);
}

struct RegisterAddress {
  known @0 :List(Contact);
}

struct RegisterAddressReply {
  contacts @0 :List(Contact);
}

struct GetStepIds {
  keys @0 :List(UInt64);
  draw @1 :Bool;
}

struct GetStepIdsReply {
  ids @0 :List(UInt64);
}

struct AwaitGroupView {
  group @0 :Text;
  generation @1 :UInt64;
  previous @2 :UInt64;
  minSize @3 :UInt32;
  list @4 :UInt64;
  updates @5 :UInt64;
  closed @6 :UInt64;
  site @7 :Site;
  tree @8 :Bool;
}

struct Site {
  locality @0 :UInt64;
  sharesMemory @1 :Bool;
}

struct GroupView {
  generation @0 :UInt64;
  id @1 :UInt64;
  members @2 :List(Contact);
  sites @3 :List(Site);
  tree @4 :Bool;
}

# The store. Its keys and values are any bytes, and need not be UTF-8.

struct StoreCall {
  action @0 :UInt8;
  key @1 :Text;
  value @2 :Text;
  expected @3 :List(Text);  # optional
  number @4 :Int64;
  ephemeral @5 :Bool;
  tasks @6 :List(Text);
}

struct StoreReply {
  found @0 :Bool;
  value @1 :Text;
  number @2 :Int64;
  names @3 :List(Text);
}

# Workers that come and go.

struct Drain {
  finished @0 :Bool;
}

struct Listing {
  job @0 :Text;
  address @1 :Text;
  incarnation @2 :UInt64;
}

struct Enlist {
  worker @0 :Listing;
}

struct ListWorkers {
  version @0 :UInt64;
}

struct ListWorkersReply {
  version @0 :UInt64;
  workers @1 :List(Listing);
}
