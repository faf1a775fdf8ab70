#pragma once

#include <coterie/server/server_options.hpp>

#include "cluster/variables.hpp"

namespace coterie::detail {

/// The part of `ServerOptions::from_environment` that says which task this is, and where the others are.
void take_place(ServerOptions& options, const Variables& variables);

}  // namespace coterie::detail
