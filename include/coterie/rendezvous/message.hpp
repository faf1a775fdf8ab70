#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/cluster/device_name.hpp>
#include <coterie/tensor/tensor.hpp>
#include <coterie/tensor/value.hpp>

namespace coterie {

/// A tensor, with the device that sent it.
struct Message {
  DeviceName from{};
  Tensor tensor{};

  /// The value, if one was sent in place of a tensor. Throws as `decode` does.
  template <class T>
  T as() const {
    return decode<T>(tensor);
  }
};

}  // namespace coterie
