// Compiles the generated code, after the workaround in wire/capnp.hpp that it needs.

#include "wire/capnp.hpp"

#include <control.capnp.c++>  // NOLINT(bugprone-suspicious-include)
