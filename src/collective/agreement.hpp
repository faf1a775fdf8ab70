#pragma once

#include <coterie/cluster/device_name.hpp>

#include <span>
#include <string_view>

#include "wire/collective_messages.hpp"

namespace coterie::detail {

/// As the method of `Group` is spelt.
std::string_view to_string(CollectiveSpec::Kind kind) noexcept;

/// What the members' intents, by rank, add up to. If they differ or make no sense, it throws `invalid_argument`: the
/// same on every member, naming the one that differs from most.
const CollectiveSpec& agree(std::span<const CollectiveSpec* const> specs, std::span<const DeviceName> tasks);

}  // namespace coterie::detail
