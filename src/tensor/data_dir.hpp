#pragma once

#include <string>
#include <vector>

#include "base/file.hpp"
#include "tensor/replace_file.hpp"

namespace coterie::detail {

/// Where the files of a model are looked for.
class Folders {
 public:
  /// Opens a regular file for reading.
  virtual File open(const std::string& path) const = 0;
  /// Opens a folder for reading.
  virtual File open_folder(const std::string& path) const = 0;

 protected:
  ~Folders() = default;
};

/// Opens `name` in the open `folder` for reading, with further `flags`. Throws unless it is a regular file.
File open_regular(int folder, const std::string& name, int flags = 0);
/// The names in `folder`, sorted.
std::vector<std::string> names_in(File folder);

/// A folder that untrusted paths cannot leave, whatever is done to its links meanwhile. An absolute path or link, or a
/// `..` above the folder, throws `permission_denied` before anything outside is looked at. Thread-safe.
class DataDir final : public Folders {
 public:
  explicit DataDir(const std::string& path);

  File open(const std::string& path) const override;
  File open_folder(const std::string& path) const override;
  /// Calls `replace_file` on the file that `path` leads to through any links. Makes the folders that are missing.
  void replace(const std::string& path, const WriteFile& write) const;

 private:
  File root_;
};

}  // namespace coterie::detail
