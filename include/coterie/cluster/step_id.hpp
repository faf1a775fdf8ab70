#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/error.hpp>

#include <cstdint>
#include <string>

namespace coterie {

/// Names a step. The ids of a server's own session lie in [0, 2^57).
using StepId = std::uint64_t;

namespace detail {

inline constexpr StepId step_id_count = StepId{1} << 57U;

/// Sets bit 57 in a peer program's step id. Such an id may be zero, which inside the library means the session's own
/// scope.
inline StepId to_internal_step(StepId step) {
  if (step < step_id_count) return step | step_id_count;
  throw Error(Code::invalid_argument, "a step's id must be below 2^57, but is " + std::to_string(step));
}

constexpr StepId to_public_step(StepId step) noexcept { return step & ~step_id_count; }

}  // namespace detail
}  // namespace coterie
