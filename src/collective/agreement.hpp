#pragma once

#include <coterie/cluster/device_name.hpp>

#include <span>

#include "wire/collective_messages.hpp"

namespace coterie::detail {

/// The spec that all ranks agree on; for a broadcast, the root's. If `specs`, which are by rank, differ or make no
/// sense, it throws the same `invalid_argument` on every rank, naming the first rank that differs from most.
const CollectiveSpec& agree(std::span<const CollectiveSpec* const> specs, std::span<const DeviceName> members);

}  // namespace coterie::detail
