#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// GCC 12 double-frees in `co_await f({.name = "a long string"})` and frees a lambda's captures early in
// `co_await f([p] {...})`. The same bugs would hit users' code, so no workaround inside the library is enough.
#if defined(__clang__)
#if __clang_major__ < 17
#error "Coterie needs Clang 17 or later, or GCC 13 or later. On Debian 12: apt install clang-19, then CXX=clang++-19."
#endif
#elif defined(__GNUC__) && __GNUC__ < 13
#error "GCC 12 and older miscompile coroutines. Use GCC 13+ or Clang 17+ (Debian 12: apt install clang-19)."
#endif

#if __cplusplus < 202002L
#error "Coterie needs C++20: compile with -std=c++20."
#endif
