#include <coterie/client/operators.hpp>

#include "kernel/builtin.hpp"

namespace coterie::detail {
namespace {

/// Only its task knows the dtype of `x`, so the number is converted there.
Handle number_like(Located x, const Attribute& number) { return x.run(builtin::scalar_like, number); }

}  // namespace

Handle combine(std::string_view op, Located x, const Operand& other) {
  if (other.number) return x.run(op, number_like(x, *other.number));
  return other.handle != nullptr ? x.run(op, *other.handle) : x.run(op, *other.tensor);
}

Handle combine_reversed(std::string_view op, const Constant& other, Located x) {
  const Device device = x.handle.device();
  if (other.number) return device.run({op, x.site}, number_like(x, *other.number), x.handle);
  return device.run({op, x.site}, *other.tensor, x.handle);
}

}  // namespace coterie::detail
