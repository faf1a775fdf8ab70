#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/cluster/device_name.hpp>
#include <coterie/tensor/tensor.hpp>

namespace coterie {

/// A tensor, with the device that sent it.
struct Message {
  DeviceName from{};
  Tensor tensor{};
};

}  // namespace coterie
