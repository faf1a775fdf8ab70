# The headers of the data plane. src/wire/messages.hpp says what the fields mean.
@0xa94c27e8b0d1f365;

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("coterie::wire");

using import "common.capnp".Error;

struct Message {
  union {
    batch @0 :Batch;
    value @1 :Value;
    claims @2 :Claims;
    report @3 :Report;
    abort @4 :Abort;
    goodbye @5 :Error;
    cancel @6 :UInt64;
    piece @7 :Piece;
    halt @8 :Halt;
    loanNotes @9 :LoanNotes;
  }
}

struct Batch {
  program @0 :Program;
  releases @1 :List(UInt64);
  parts @2 :List(Part);
}

struct Program {
  instructions @0 :List(Instruction);
  operands @1 :List(UInt64);
  attributes @2 :List(Attribute);
}

struct Part {
  id @0 :UInt64;
  span @1 :UInt64;
  program @2 :Program;
  exports @3 :List(UInt64);
}

struct Instruction {
  id @0 :UInt64;
  amount @1 :UInt64;
  op @2 :UInt32;
  peer @3 :UInt32;
  device @4 :UInt16;
  inputs @5 :UInt16;
  predecessors @6 :UInt16;
  attributes @7 :UInt16;
  kind @8 :UInt8;
  step @9 :UInt64;
}

struct Attribute {
  name @0 :Text;
  union {
    boolean @1 :Bool;
    integer @2 :Int64;
    large @3 :UInt64;
    real @4 :Float64;
    string @5 :Text;
    dtype @6 :UInt8;
    integers @7 :List(Int64);
    reals @8 :List(Float64);
  }
}

struct Value {
  stage @0 :UInt8;
  transfer @1 :UInt64;
  serial @2 :UInt64;
  step @3 :UInt64;
  sourceDevice @4 :UInt16;
  targetDevice @5 :UInt16;
  name @6 :Text;
  union {
    nothing @7 :Void;
    payload @8 :Payload;
    failure @9 :Error;
  }
}

struct Payload {
  # The bytes are little-endian and row-major.
  dtype @0 :UInt8;
  shape @1 :List(Int64);
  length @2 :UInt64;
  tag @3 :UInt32;
  loan @4 :Loan;
}

struct Claims {
  taken @0 :List(UInt64);
  pulled @1 :List(UInt64);
  hurry @2 :Bool;
}

struct Report {
  ended @0 :UInt64;
  drained @1 :Int64;
  failures @2 :List(Error);
  barriers @3 :List(UInt64);
  cuts @4 :List(Cut);

  struct Cut {
    peer @0 :UInt32;
    generation @1 :UInt64;
    reason @2 :Text;
  }
}

struct Abort {
  step @0 :UInt64;
  failure @1 :Error;
}

struct Piece {
  group @0 :UInt64;
  step @1 :UInt64;
  turn @2 :UInt64;
  index @3 :UInt32;
  opening @4 :Bool;
  joiners @5 :Bool;
  payload @6 :Payload;

  # The intent, in an opening.
  kind @7 :UInt8;
  reduce @8 :UInt8;
  dtype @9 :UInt8;
  hasTensor @10 :Bool;
  root @11 :Int32;
  shape @12 :List(Int64);
}

struct Halt {
  group @0 :UInt64;
  failure @1 :Error;
  from @2 :Turn;
  running @3 :List(Turn);

  struct Turn {
    step @0 :UInt64;
    number @1 :UInt64;
  }
}

struct Loan {
  region @0 :UInt64;
  regionLength @1 :UInt64;
  offset @2 :UInt64;
  echoOf @3 :UInt32;
}

struct LoanNotes {
  returned @0 :List(UInt64);
  wanted @1 :List(UInt64);
  mapped @2 :List(UInt64);
  forgotten @3 :List(UInt64);
}
