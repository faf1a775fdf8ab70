#include <coterie/tensor/npy.hpp>

#include <coterie/tensor/npy_header.hpp>

#include "base/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <fmt/format.h>

namespace coterie {
namespace detail {
namespace {

namespace fs = std::filesystem;

void swap_bytes(DType dtype, std::span<std::byte> bytes) {
  visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
    for (std::size_t i = 0; i < bytes.size(); i += sizeof(T)) std::ranges::reverse(bytes.subspan(i, sizeof(T)));
  });
}

/// Appends up to `count` bytes: fewer at the end of the file.
void read_more(int descriptor, std::string& bytes, std::size_t count) {
  const std::size_t before = bytes.size();
  bytes.resize(before + count);
  bytes.resize(before + read_fully(descriptor, std::as_writable_bytes(std::span(bytes).subspan(before))));
}

NpyHeader read_header(int descriptor) {
  std::string bytes;
  read_more(descriptor, bytes, npy_prefix_size);
  read_more(descriptor, bytes, npy_header_size(bytes) - npy_prefix_size);
  return parse_npy_header(bytes);
}

/// Nothing for a pipe, which cannot tell.
std::optional<std::size_t> bytes_left(int descriptor) {
  struct stat status{};
  const off_t position = lseek(descriptor, 0, SEEK_CUR);
  if (position < 0 || fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return {};
  return static_cast<std::size_t>(std::max<off_t>(status.st_size - position, 0));
}

/// The data as it lies in the file. It is allocated only once the bytes are known to exist.
Buffer read_data(int descriptor, const NpyHeader& header, const std::shared_ptr<Allocator>& allocator) {
  const std::size_t size = header.shape.elements() * size_of(header.dtype);
  const auto expect_all = [&](std::size_t found) {
    if (found >= size) return;
    throw Error(Code::data_loss, fmt::format("the file is truncated: shape {} of {} needs {} bytes, but it has {}",
                                             to_string(header.shape), to_string(header.dtype), size, found));
  };

  if (const std::optional<std::size_t> left = bytes_left(descriptor)) {
    expect_all(*left);
    Buffer data(size, allocator);
    expect_all(read_fully(descriptor, {data.data(), size}));
    return data;
  }

  constexpr std::size_t chunk_size = std::size_t{1} << 20U;
  std::vector<Buffer> chunks;
  for (std::size_t done = 0; done < size; done += chunk_size) {
    const Buffer& chunk = chunks.emplace_back(std::min(chunk_size, size - done), allocator);
    const std::size_t count = read_fully(descriptor, {chunk.data(), chunk.size()});
    if (count < chunk.size()) expect_all(done + count);
  }
  Buffer data(size, allocator);
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const Buffer chunk = std::move(chunks[i]);
    std::memcpy(data.data() + (i * chunk_size), chunk.data(), chunk.size());
  }
  return data;
}

/// Bytes after the array mean that its header lied, unless they are another array: `numpy.save` can append.
void expect_end(int descriptor, const Tensor& tensor) {
  std::string next;
  read_more(descriptor, next, npy_magic.size());
  if (next.empty() || next == npy_magic) return;
  throw Error(Code::data_loss, fmt::format("the file has more than the {} bytes of data that shape {} of {} needs",
                                           tensor.size_bytes(), to_string(tensor.shape()), to_string(tensor.dtype())));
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

/// Writes beside `target`, and renames. A file that was there hands on its permissions.
void replace_file(const fs::path& target, std::optional<mode_t> mode, const Tensor& tensor, NpyOptions options) {
  const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
  std::random_device random;
  const fs::path temporary = folder / fmt::format(".coterie-{:08x}{:08x}.tmp", random(), random());
  const File file(temporary, O_WRONLY | O_CREAT | O_EXCL, mode.value_or(0666));
  try {
    if (mode) fchmod(file.descriptor(), *mode);  // undoes the umask, where the file system has permissions
    write_npy(file.descriptor(), tensor, options);
    if (fsync(file.descriptor()) != 0) throw file_error("write the file");
    if (std::rename(temporary.c_str(), target.c_str()) != 0) throw file_error("replace the file");
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
  // The rename has happened, so a folder that cannot be synced is no failure of the save.
  if (const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); descriptor >= 0) {
    fsync(descriptor);
    close(descriptor);
  }
}

}  // namespace

Tensor read_npy(int descriptor, const std::shared_ptr<Allocator>& allocator) {
  NpyHeader header = read_header(descriptor);
  Buffer data = read_data(descriptor, header, allocator);
  const std::span<std::byte> bytes(data.data(), data.size());
  if (header.endian != std::endian::native) swap_bytes(header.dtype, bytes);
  if (header.dtype == DType::boolean) normalise_booleans(bytes);
  if (header.order == Order::column_major && header.shape.rank() > 1) {
    Buffer rows(data.size(), allocator);
    copy_from_column_major(header.dtype, header.shape, data.data(), rows.data());
    data = std::move(rows);
  }
  return TensorAccess::wrap(header.dtype, std::move(header.shape), std::move(data));
}

void write_npy(int descriptor, const Tensor& tensor, NpyOptions options) {
  if (!tensor) throw Error(Code::invalid_argument, "the tensor holds nothing");
  const std::string header =
      print_npy_header({tensor.dtype(), tensor.shape(), options.order, options.endian}, options.version);

  Tensor data = tensor;
  if (options.order == Order::column_major) {
    // Rows are the columns of the reversed shape, so reading them as such gives the transpose.
    std::vector<std::int64_t> reversed(tensor.shape().begin(), tensor.shape().end());
    std::reverse(reversed.begin(), reversed.end());
    data = Tensor::from_bytes(tensor.dtype(), reversed, tensor.bytes(), Order::column_major);
  }
  if (options.endian != std::endian::native) swap_bytes(data.dtype(), data.mutable_bytes());

  write_fully(descriptor, std::as_bytes(std::span(header)));
  write_fully(descriptor, data.bytes());
}

}  // namespace detail

Tensor load_npy(const std::filesystem::path& path) {
  try {
    const detail::File file(path, O_RDONLY);
    Tensor tensor = detail::read_npy(file.descriptor());
    detail::expect_end(file.descriptor(), tensor);
    return tensor;
  } catch (...) {
    throw detail::in_file(path, detail::to_error(std::current_exception()));
  }
}

void save_npy(const std::filesystem::path& path, const Tensor& tensor, NpyOptions options) {
  try {
    struct stat old{};
    if (stat(path.c_str(), &old) != 0) {
      detail::replace_file(detail::follow_links(path), std::nullopt, tensor, options);
    } else if (S_ISREG(old.st_mode)) {
      // A rename would get round a file's write protection.
      if (faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0) throw detail::file_error("replace the file");
      detail::replace_file(detail::follow_links(path), old.st_mode & 0777U, tensor, options);
    } else {
      detail::write_npy(detail::File(path, O_WRONLY).descriptor(), tensor, options);
    }
  } catch (...) {
    throw detail::in_file(path, detail::to_error(std::current_exception()));
  }
}

}  // namespace coterie
