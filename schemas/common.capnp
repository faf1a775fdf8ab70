# Types that both planes use. Schemas only grow: never renumber, retype or remove a field.
@0xd3b1f6a07c5e9142;

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("coterie::wire");

struct Error {
  code @0 :UInt8;  # coterie::Code; an unknown number is read as `unknown`
  message @1 :Text;
  task @2 :Text;
  op @3 :Text;
  origin @4 :UInt64;
}
