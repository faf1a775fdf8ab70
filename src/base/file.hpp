#pragma once

#include <coterie/base/error.hpp>

#include <fcntl.h>
#include <sys/types.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace coterie::detail {

/// Turns the `errno` of a failed file call into an `Error` that reads `cannot ACTION: REASON`.
inline Error file_error(std::string_view action, int number = errno) {
  Code code = Code::unknown;
  if (number == ENOENT || number == ENOTDIR) code = Code::not_found;
  if (number == EACCES || number == EPERM || number == EROFS) code = Code::permission_denied;
  if (number == EISDIR || number == ENAMETOOLONG || number == ELOOP) code = Code::invalid_argument;
  if (number == ENOSPC || number == EDQUOT || number == EFBIG || number == EMFILE || number == ENFILE) {
    code = Code::resource_exhausted;
  }
  return {code, "cannot " + std::string(action) + ": " + std::generic_category().message(number)};
}

/// Returns `error` with `path` put before its text.
inline Error in_file(const std::string& path, const Error& error) { return {error.code(), path + ": " + error.what()}; }

/// An open file that no child process inherits.
class File {
 public:
  /// A relative `path` starts from the open `folder`.
  File(int folder, const std::string& path, int flags, mode_t mode = 0)
      : descriptor_(openat(folder, path.c_str(), flags | O_CLOEXEC, mode)) {
    if (descriptor_ < 0) throw file_error((flags & O_CREAT) != 0 ? "create the file" : "open the file");
  }
  File(const std::string& path, int flags, mode_t mode = 0) : File(AT_FDCWD, path, flags, mode) {}
  /// Takes ownership of `descriptor`.
  explicit File(int descriptor) noexcept : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int descriptor() const noexcept { return descriptor_; }
  int release() noexcept { return std::exchange(descriptor_, -1); }

 private:
  int descriptor_;
};

/// Fills `into`, and returns how many bytes that was: fewer only at the end of the file.
inline std::size_t read_fully(int descriptor, std::span<std::byte> into) {
  std::size_t done = 0;
  while (done < into.size()) {
    const ssize_t count = ::read(descriptor, into.data() + done, into.size() - done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) throw file_error("read the file");
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  return done;
}

inline void write_fully(int descriptor, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) throw file_error("write the file");
    if (count > 0) bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

/// Appends up to `count` bytes, and returns how many that was: fewer only at the end of the file.
inline std::size_t read_more(int descriptor, std::string& bytes, std::size_t count) {
  const std::size_t before = bytes.size();
  bytes.resize(before + count);
  bytes.resize(before + read_fully(descriptor, std::as_writable_bytes(std::span(bytes).subspan(before))));
  return bytes.size() - before;
}

/// Reads a file or a pipe to its end, but stops soon after `most` bytes.
inline std::string read_start_of_file(const std::string& path, std::size_t most) {
  constexpr std::size_t chunk = 4096;
  const File file(path, O_RDONLY);
  std::string text;
  for (bool more = true; more && text.size() <= most;) more = read_more(file.descriptor(), text, chunk) == chunk;
  return text;
}

/// Reads all of a file or a pipe. Throws `invalid_argument` if that is more than `most` bytes.
inline std::string read_small_file(const std::string& path, std::size_t most) {
  std::string text = read_start_of_file(path, most);
  if (text.size() <= most) return text;
  throw Error(Code::invalid_argument, "the file is longer than the limit of " + std::to_string(most) + " bytes");
}

}  // namespace coterie::detail
