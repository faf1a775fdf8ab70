#include "idx.hpp"

#include <zlib.h>

#include <array>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>

namespace co = coterie;

co::Tensor load_idx(const std::string& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw std::system_error(errno, std::generic_category(), path);
  const auto read = [&](void* into, std::size_t size) {
    if (gzfread(into, 1, size, file.get()) != size) throw std::runtime_error(path + ": damaged or cut short");
  };

  // Two zeros, the element type and the rank; then each extent, most significant byte first.
  constexpr std::uint8_t unsigned_bytes = 8;
  std::array<std::uint8_t, 4> word{};
  read(word.data(), word.size());
  if (word[0] != 0 || word[1] != 0 || word[2] != unsigned_bytes) {
    throw std::runtime_error(path + ": not an IDX file of bytes");
  }
  co::Shape shape;
  for (int axes = word[3]; axes > 0; --axes) {
    read(word.data(), word.size());
    std::int64_t extent = 0;
    for (const std::uint8_t byte : word) extent = (extent << 8) | byte;
    shape.push_back(extent);
  }

  co::Tensor tensor = co::Tensor::empty(co::DType::u8, shape);
  read(tensor.mutable_bytes().data(), tensor.size_bytes());
  return tensor;
}
