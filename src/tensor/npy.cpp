#include <coterie/tensor/npy.hpp>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "base/file.hpp"
#include "base/refuse.hpp"
#include "tensor/formats.hpp"
#include "tensor/npy_header.hpp"
#include "tensor/replace_file.hpp"

namespace coterie {
namespace detail {
namespace {

namespace fs = std::filesystem;

NpyHeader read_header(int descriptor) {
  std::string bytes;
  read_more(descriptor, bytes, npy_prefix_size);
  read_more(descriptor, bytes, npy_header_size(bytes) - npy_prefix_size);
  return parse_npy_header(bytes);
}

/// The number of bytes from the descriptor's position to the end of the file; nothing for a pipe.
std::optional<std::size_t> bytes_left(int descriptor) {
  struct stat status{};
  const off_t position = lseek(descriptor, 0, SEEK_CUR);
  if (position < 0 || fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return {};
  return static_cast<std::size_t>(std::max<off_t>(status.st_size - position, 0));
}

std::size_t data_size(const NpyHeader& header) { return header.shape.elements() * size_of(header.dtype); }

void expect_data(const NpyHeader& header, std::size_t found) {
  if (found >= data_size(header)) return;
  refuse<Code::data_loss>("the file is truncated: shape {} of {} needs {} bytes, but it has {}",
                          to_string(header.shape), to_string(header.dtype), data_size(header), found);
}

Shape reversed(const Shape& shape) {
  return std::vector(std::reverse_iterator(shape.end()), std::reverse_iterator(shape.begin()));
}

/// Reads `box` of the array whose data is next in a regular file, in the file's own layout.
Tensor read_from_file(int descriptor, const NpyHeader& header, const Box& box, const Allocate& allocate) {
  const auto start = static_cast<std::uint64_t>(lseek(descriptor, 0, SEEK_CUR));
  if (header.order == Order::row_major) return read_box(descriptor, start, header.dtype, header.shape, box, allocate);
  const Box mirrored{{box.begin.rbegin(), box.begin.rend()}, reversed(box.shape)};
  return read_box(descriptor, start, header.dtype, reversed(header.shape), mirrored, allocate).reshaped(box.shape);
}

/// Like `read_from_file`, for all of the array. The tensor is allocated only once the bytes are known to exist.
Tensor read_from_pipe(int descriptor, const NpyHeader& header, const Allocate& allocate) {
  const std::size_t size = data_size(header);
  constexpr std::size_t chunk_size = std::size_t{1} << 20U;
  std::vector<Tensor> chunks;
  for (std::size_t done = 0; done < size; done += chunk_size) {
    Tensor& chunk = chunks.emplace_back(allocate(DType::u8, {std::min(chunk_size, size - done)}));
    const std::size_t count = read_fully(descriptor, chunk.mutable_bytes());
    if (count < chunk.size()) expect_data(header, done + count);
  }
  Tensor data = allocate(header.dtype, header.shape);
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const Tensor chunk = std::move(chunks[i]);
    std::memcpy(data.mutable_bytes().data() + (i * chunk_size), chunk.bytes().data(), chunk.size());
  }
  return data;
}

Tensor in_native_form(Tensor data, const NpyHeader& header, const Allocate& allocate) {
  if (header.endian != std::endian::native) swap_bytes(data);
  if (header.dtype == DType::boolean) normalise_booleans(data.mutable_bytes());
  if (header.order == Order::row_major || data.shape().rank() < 2) return data;
  Tensor rows = allocate(header.dtype, data.shape());
  copy_from_column_major(header.dtype, data.shape(), data.bytes().data(), rows.mutable_bytes().data());
  return rows;
}

/// Bytes after the array mean that its header is wrong, unless they are another array: `numpy.save` can append.
void expect_end(int descriptor, const NpyHeader& header) {
  std::string next;
  read_more(descriptor, next, npy_magic.size());
  if (next.empty() || next == npy_magic) return;
  refuse<Code::data_loss>("the file has more than the {} bytes of data that shape {} of {} needs", data_size(header),
                          to_string(header.shape), to_string(header.dtype));
}

void seek(int descriptor, off_t bytes, int from) {
  if (lseek(descriptor, bytes, from) < 0) throw file_error("read the file");
}

/// Where a chain of symbolic links ends, whether or not a file is there yet.
fs::path follow_links(fs::path path) {
  constexpr int most_links = 40;
  for (int i = 0; i < most_links; ++i) {
    std::error_code no_link;
    const fs::path target = fs::read_symlink(path, no_link);
    if (no_link) return path;
    path = path.parent_path() / target;
  }
  throw file_error("create the file", ELOOP);
}

}  // namespace

Tensor read_npy_file(int descriptor, const Allocate& allocate, const ChooseBox& choose) {
  const NpyHeader header = read_header(descriptor);
  const std::optional<std::size_t> left = bytes_left(descriptor);
  if (!left) {
    Tensor data = read_from_pipe(descriptor, header, allocate);
    expect_end(descriptor, header);
    return in_native_form(std::move(data), header, allocate);
  }
  // Check the bytes after the array now, so that a wrong header is found before the allocation.
  expect_data(header, *left);
  const off_t data_begin = lseek(descriptor, 0, SEEK_CUR);
  seek(descriptor, static_cast<off_t>(data_size(header)), SEEK_CUR);
  expect_end(descriptor, header);
  seek(descriptor, data_begin, SEEK_SET);
  const Box box = choose ? choose(header.shape) : Box::all_of(header.shape);
  return in_native_form(read_from_file(descriptor, header, box, allocate), header, allocate);
}

StoredTensor describe_npy_file(int descriptor) {
  const NpyHeader header = read_header(descriptor);
  if (const std::optional<std::size_t> left = bytes_left(descriptor)) expect_data(header, *left);
  return {{}, header.dtype, std::string(to_string(header.dtype)), header.shape};
}

FileImage npy_image(const Tensor& tensor, NpyOptions options) {
  if (!tensor) refuse("the tensor holds nothing");
  std::string header =
      print_npy_header({tensor.dtype(), tensor.shape(), options.order, options.endian}, options.version);

  Tensor data = tensor;
  if (options.order == Order::column_major) {
    // Rows are the columns of the reversed shape, so reading them as such gives the transpose.
    data = Tensor::from_bytes(tensor.dtype(), reversed(tensor.shape()), tensor.bytes(), Order::column_major);
  }
  if (options.endian != std::endian::native) swap_bytes(data);
  return {std::move(header), {std::move(data)}};
}

}  // namespace detail

Tensor load_npy(const std::filesystem::path& path) {
  try {
    return detail::read_npy_file(detail::File(path, O_RDONLY).descriptor(), Tensor::empty);
  } catch (...) {
    throw detail::in_file(path, detail::to_error(std::current_exception()));
  }
}

void save_npy(const std::filesystem::path& path, const Tensor& tensor, NpyOptions options) {
  try {
    const auto write = [&](int descriptor) { detail::write_image(descriptor, detail::npy_image(tensor, options)); };
    struct stat old{};
    if (stat(path.c_str(), &old) == 0 && !S_ISREG(old.st_mode)) {
      write(detail::File(path, O_WRONLY).descriptor());
      return;
    }
    const std::filesystem::path target = detail::follow_links(path);
    const detail::File folder(target.has_parent_path() ? target.parent_path() : ".", O_PATH | O_DIRECTORY);
    detail::replace_file(folder.descriptor(), target.filename(), write);
  } catch (...) {
    throw detail::in_file(path, detail::to_error(std::current_exception()));
  }
}

}  // namespace coterie
