#pragma once

// Between the plain structs for status and tracing, and the control plane's schema.

#include "wire/control_codec.hpp"

namespace coterie::detail {

void write(wire::Worker::StatusParams::Builder to, const GetStatus& request);
void write(wire::Lease::TraceParams::Builder to, const Tracing& request);
GetStatus read(wire::Worker::StatusParams::Reader from);
Tracing read(wire::Lease::TraceParams::Reader from);

void write(wire::Worker::StatusResults::Builder to, const TaskStatus& reply);
void write(wire::Lease::TraceResults::Builder to, const Tracing::Reply& reply);
TaskStatus read(wire::Worker::StatusResults::Reader from);
Tracing::Reply read(wire::Lease::TraceResults::Reader from);

}  // namespace coterie::detail
