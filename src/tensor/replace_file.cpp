#include "tensor/replace_file.hpp"

#include <sys/stat.h>

#include <cstdio>
#include <optional>
#include <random>

#include <fmt/format.h>

#include "base/file.hpp"

namespace coterie::detail {
namespace {

constexpr const char* own_descriptors = "/proc/self/fd";

/// The permissions of the file that is to be replaced, if there is one.
std::optional<mode_t> inherited_mode(int folder, const std::string& name) {
  struct stat old{};
  if (fstatat(folder, name.c_str(), &old, AT_SYMLINK_NOFOLLOW) != 0) {
    if (errno == ENOENT) return {};
    throw file_error("create the file");
  }
  if (!S_ISREG(old.st_mode)) throw Error(Code::invalid_argument, "this is not a regular file");
  // A rename would get round a file's write protection.
  if (faccessat(folder, name.c_str(), W_OK, AT_EACCESS) != 0 && errno != ENOENT) throw file_error("replace the file");
  return old.st_mode & 0777U;
}

/// Opens a file with no name yet, so that a killed process leaves nothing behind. Returns nothing where the file system
/// lacks O_TMPFILE, as NFS does.
std::optional<File> open_unnamed(int folder, mode_t mode) {
  if (access(own_descriptors, X_OK) != 0) return {};
  const int descriptor = openat(folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  if (descriptor < 0) return {};
  return File(descriptor);
}

void give_name(const File& unnamed, int folder, const std::string& name) {
  const std::string self = fmt::format("{}/{}", own_descriptors, unnamed.descriptor());
  if (linkat(AT_FDCWD, self.c_str(), folder, name.c_str(), AT_SYMLINK_FOLLOW) != 0) throw file_error("create the file");
}

}  // namespace

void replace_file(int folder, const std::string& name, const WriteFile& write) {
  const std::optional<mode_t> inherited = inherited_mode(folder, name);
  const mode_t mode = inherited.value_or(0666);
  std::random_device random;
  const std::string temporary = fmt::format(".coterie-{:08x}{:08x}.tmp", random(), random());

  std::optional<File> file = open_unnamed(folder, mode);
  const bool unnamed = file.has_value();
  if (!unnamed) file.emplace(folder, temporary, O_WRONLY | O_CREAT | O_EXCL, mode);
  try {
    if (inherited) fchmod(file->descriptor(), mode);  // undoes the umask, where the file system has permissions
    write(file->descriptor());
    if (fsync(file->descriptor()) != 0) throw file_error("write the file");
    if (unnamed) give_name(*file, folder, temporary);
    if (renameat(folder, temporary.c_str(), folder, name.c_str()) != 0) throw file_error("replace the file");
  } catch (...) {
    unlinkat(folder, temporary.c_str(), 0);
    throw;
  }
  sync_folder(folder);
}

void sync_folder(int folder) noexcept {
  const File readable(openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (readable.descriptor() >= 0) fsync(readable.descriptor());
}

}  // namespace coterie::detail
