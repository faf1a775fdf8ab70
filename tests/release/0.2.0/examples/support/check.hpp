#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

namespace support {

/// Prints `claim` if it holds, and throws if it does not.
inline void check(bool holds, const std::string& claim) {
  if (!holds) throw std::runtime_error("it is not so that " + claim);
  std::puts(claim.c_str());
  std::fflush(stdout);
}

}  // namespace support
