#pragma once

// Encoded values. The package reads and writes their MessagePack, and the library holds the tensors inside.

#include <span>
#include <string>

#include "python/arrays.hpp"

namespace coterie::python {

/// A tuple of the value's signature, its MessagePack, the tensors inside it, and `operands`. Throws unless it is one
/// whole object within the format's limits.
nb::tuple open_value(Tensor encoded, std::span<Tensor> operands = {});

/// A copy that is never destroyed, as calls and receives need. It needs the GIL.
const std::string& lasting_signature(const std::string& signature);

}  // namespace coterie::python
