#pragma once

#include <coterie/base/error.hpp>

#include <cstdint>
#include <string>

namespace coterie {

/// Names a step. Those of a server's own session lie in [0, 2^57).
using StepId = std::uint64_t;

namespace detail {

inline constexpr StepId step_id_count = StepId{1} << 57U;

/// Inside the library, step zero is a session's own scope. So a peer program's steps, which may be zero, are marked.
inline StepId marked(StepId step) {
  if (step < step_id_count) return step | step_id_count;
  throw Error(Code::invalid_argument, "a step's id must be below 2^57, but is " + std::to_string(step));
}

constexpr StepId unmarked(StepId step) noexcept { return step & ~step_id_count; }

}  // namespace detail
}  // namespace coterie
