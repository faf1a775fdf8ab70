#pragma once

// Include this before any other Cap'n Proto header.

#include <capnp/common.h>
#include <kj/string.h>

// Under C++20, version 0.9's blob.h compares a `const char*` with a `kj::StringPtr` by operators that it has left out.
#if CAPNP_VERSION < 10000
namespace kj {
inline bool operator==(const char* a, const StringPtr& b) { return b == StringPtr(a); }
inline bool operator!=(const char* a, const StringPtr& b) { return !(b == StringPtr(a)); }
}  // namespace kj
#endif
