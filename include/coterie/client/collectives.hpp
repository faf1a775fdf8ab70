#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Collectives for a client, which docs/ops.md describes. Each takes one handle for each member, in the order of their
// ranks, and gives one on each member's device, with what a `Group` would give that rank. Like ordinary ops, they
// return at once, can be traced, and run in `step` if one is given.
//
// No members, an empty handle or device, or a mix of contexts throws `invalid_argument`. A member that differs in
// dtype or shape gives every result one `invalid_argument` that names it. A failed input or a lost task fails them all.

#include <coterie/client/device.hpp>
#include <coterie/client/step.hpp>
#include <coterie/collective/reduce.hpp>

#include <vector>

namespace coterie::ops {

/// The members' tensors, combined element by element. Every member gets the same bits.
std::vector<Handle> all_reduce(const std::vector<Handle>& members, Reduce reduce = Reduce::sum, const Step& step = {});
/// The tensor of `root` on each of `devices`, among which its own need not be.
std::vector<Handle> broadcast(const Handle& root, const std::vector<Device>& devices, const Step& step = {});
/// The members' tensors, joined along the first axis. A scalar counts as one row, here and below.
std::vector<Handle> all_gather(const std::vector<Handle>& members, const Step& step = {});
/// Each rank's rows of what `all_reduce` would give. Where the rows do not divide evenly, lower ranks get one more.
std::vector<Handle> reduce_scatter(const std::vector<Handle>& members, Reduce reduce = Reduce::sum,
                                   const Step& step = {});
/// Each rank's rows of every member's tensor, split as in `reduce_scatter` and joined along the first axis.
std::vector<Handle> all_to_all(const std::vector<Handle>& members, const Step& step = {});
/// Handles for `ready` or `after`, with no tensor, that end once all of `members` have. Those may be of any dtypes and
/// shapes, or of ops with no output.
std::vector<Handle> barrier(const std::vector<Handle>& members, const Step& step = {});

}  // namespace coterie::ops
