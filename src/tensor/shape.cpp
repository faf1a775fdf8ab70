#include <coterie/tensor/shape.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace coterie {

void Shape::refuse(std::int64_t extent) const {
  if (extent < 0)
    throw Error(Code::invalid_argument, fmt::format("axis {} of a shape is negative: {}", rank(), extent));
  if (rank() == max_rank) throw Error(Code::invalid_argument, fmt::format("a shape has at most {} axes", max_rank));
  throw Error(Code::invalid_argument,
              fmt::format("a shape overflows: {} times {} is more than 2^59 elements", to_string(*this), extent));
}

void Shape::no_such_axis(std::size_t axis) const {
  throw Error(Code::out_of_range, fmt::format("shape {} has no axis {}", to_string(*this), axis));
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape.begin(), shape.end(), ",")); }

}  // namespace coterie
