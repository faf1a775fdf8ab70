#include <coterie/tensor/tensor.hpp>

#include <iterator>
#include <ostream>

#include <fmt/format.h>

namespace coterie {
namespace {

class Printer {
 public:
  Printer(const Tensor& tensor, std::string& text) : tensor_(tensor), text_(text) {}

  /// Prints the block whose outermost axis is `axis`, and which has `count` elements from `first` on.
  void print(std::size_t axis, std::size_t first, std::size_t count) {
    if (axis == tensor_.shape().rank()) return print_element(first);
    const auto extent = static_cast<std::size_t>(tensor_.shape()[axis]);
    const bool abridged = tensor_.size() > most_in_full && extent > 2 * edge;
    text_ += '[';
    for (std::size_t i = 0; i < extent; ++i) {
      if (i != 0) text_ += ", ";
      if (printed_ == most) {
        text_ += "...";
        break;
      }
      if (abridged && i == edge) {
        text_ += "..., ";
        i = extent - edge;
      }
      print(axis + 1, first + (i * (count / extent)), count / extent);
    }
    text_ += ']';
  }

 private:
  static constexpr std::size_t most_in_full = 64;
  static constexpr std::size_t edge = 3;
  /// The most elements to print. A tensor with many short axes would otherwise print in full.
  static constexpr std::size_t most = 256;

  void print_element(std::size_t index) {
    ++printed_;
    detail::visit_dtype(tensor_.dtype(), [&]<class T>(std::type_identity<T>) {
      using Shown = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
      fmt::format_to(std::back_inserter(text_), "{}", static_cast<Shown>(tensor_.values<T>()[index]));
    });
  }

  const Tensor& tensor_;
  std::string& text_;
  std::size_t printed_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& stream, const detail::Printed& value) { return stream << value.text; }

std::string to_string(const Tensor& tensor) {
  if (!tensor) return "no tensor";
  std::string text = fmt::format("{}{} ", to_string(tensor.dtype()), to_string(tensor.shape()));
  if (tensor.on_device()) return text + "on a device";
  if (tensor.size() == 0) return text + "[]";
  Printer(tensor, text).print(0, 0, tensor.size());
  return text;
}

}  // namespace coterie
