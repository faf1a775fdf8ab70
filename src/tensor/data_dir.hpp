#pragma once

#include <string>

#include "base/file.hpp"
#include "tensor/replace_file.hpp"

namespace coterie::detail {

/// A folder that untrusted paths cannot leave, whatever is done to its links meanwhile. An absolute path or link, or a
/// `..` above the folder, throws `permission_denied` before anything outside is looked at. Thread-safe.
class DataDir {
 public:
  explicit DataDir(const std::string& path);

  /// Opens a regular file for reading.
  File open(const std::string& path) const;
  /// Calls `replace_file` on the file that `path` leads to through any links. Makes the folders that are missing.
  void replace(const std::string& path, const WriteFile& write) const;

 private:
  File root_;
};

}  // namespace coterie::detail
