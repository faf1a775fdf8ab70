#include <coterie/tensor/inspect.hpp>

#include <algorithm>

#include <fmt/format.h>

#include "base/file.hpp"
#include "base/text.hpp"
#include "command/commands.hpp"

namespace coterie::detail {

void execute(const InspectCommand& command) {
  constexpr std::size_t widest_column = 100;
  std::vector<StoredTensor> tensors = inspect(command.path);
  std::size_t name_width = 0, dtype_width = 0;
  for (StoredTensor& tensor : tensors) {
    tensor.name = tensor.name.empty() ? "-" : plain_text(tensor.name);
    tensor.dtype_name = printable(tensor.dtype_name);
    name_width = std::min(std::max(name_width, tensor.name.size()), widest_column);
    dtype_width = std::max(dtype_width, tensor.dtype_name.size());
  }
  std::string text;
  for (const StoredTensor& tensor : tensors)
    text += fmt::format("{:{}}  {:{}}  {}\n", tensor.name, name_width, tensor.dtype_name, dtype_width,
                        to_string(tensor.shape));
  write_fully(STDOUT_FILENO, std::as_bytes(std::span(text)));
}

}  // namespace coterie::detail
