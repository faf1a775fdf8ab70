#pragma once

#include "base/file.hpp"
#include "tensor/replace_file.hpp"

#include <string>

namespace coterie::detail {

/// A folder that untrusted paths cannot leave, whatever is done to its links meanwhile. An absolute path or link, or a
/// `..` above the folder, throws `permission_denied` before anything outside is looked at. Thread-safe.
class DataDir {
 public:
  explicit DataDir(const std::string& path);

  /// A regular file, to read.
  File open(const std::string& path) const;
  /// As `replace_file`, at the end of any links. It makes the folders that are missing.
  void replace(const std::string& path, const WriteFile& write) const;

 private:
  File root_;
};

}  // namespace coterie::detail
