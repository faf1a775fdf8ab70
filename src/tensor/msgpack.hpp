#pragma once

#define MSGPACK_NO_BOOST

#include <msgpack/null_visitor.hpp>
#include <msgpack/pack.hpp>
#include <msgpack/unpack.hpp>
