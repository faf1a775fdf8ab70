#pragma once

// Between the control plane's plain structs and its schema.

#include "wire/requests.hpp"

#include "wire/wire.hpp"

#include <control.capnp.h>

namespace coterie::detail {

void write(wire::Worker::CreateContextParams::Builder to, const CreateContext& request);
void write(wire::Worker::AttachParams::Builder to, const Attach& request);
void write(wire::Worker::ExplainParams::Builder to, const Explain& request);
void write(wire::Lease::UpdateParams::Builder to, const UpdateView& request);

// These throw an `Error` for what no client of ours would send.
CreateContext read(wire::Worker::CreateContextParams::Reader from);
Attach read(wire::Worker::AttachParams::Reader from);
Explain read(wire::Worker::ExplainParams::Reader from);
UpdateView read(wire::Lease::UpdateParams::Reader from);
inline KeepAlive read(wire::Lease::KeepAliveParams::Reader /*from*/) { return {}; }
inline GetStats read(wire::Lease::StatsParams::Reader /*from*/) { return {}; }
inline CloseContext read(wire::Lease::CloseParams::Reader /*from*/) { return {}; }

void write(wire::Worker::CreateContextResults::Builder to, const CreateContext::Reply& reply);
void write(wire::Worker::AttachResults::Builder to, const Attach::Reply& reply);
void write_stats(wire::Stats::Builder stats, const Stats& reply);
inline void write(wire::Lease::StatsResults::Builder to, const Stats& reply) { write_stats(to.initStats(), reply); }

CreateContext::Reply read(wire::Worker::CreateContextResults::Reader from);
Attach::Reply read(wire::Worker::AttachResults::Reader from);
Stats read_stats(wire::Stats::Reader stats);
inline Stats read(wire::Lease::StatsResults::Reader from) { return read_stats(from.getStats()); }

}  // namespace coterie::detail
