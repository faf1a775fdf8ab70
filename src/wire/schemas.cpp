// The generated code, compiled behind the header that makes it compile.

#include "wire/capnp.hpp"

// NOLINTBEGIN(bugprone-suspicious-include)
#include <common.capnp.c++>
#include <control.capnp.c++>
#include <data.capnp.c++>
// NOLINTEND(bugprone-suspicious-include)
