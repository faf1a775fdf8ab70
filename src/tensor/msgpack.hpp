#pragma once

#define MSGPACK_NO_BOOST

#include <msgpack/pack.hpp>
#include <msgpack/unpack.hpp>

// It needs the integer types that those bring.
#include <msgpack/null_visitor.hpp>
