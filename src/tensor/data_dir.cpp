// The system is only ever given one name, in a folder that is already open, and never follows a link or `..` itself. So
// there is no moment between a check and a use in which a path could change its meaning. (`openat2` can do the same,
// but kernels before 5.6 and many containers lack it.)

#include "tensor/data_dir.hpp"

#include <dirent.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <climits>
#include <memory>
#include <optional>
#include <vector>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

constexpr int folder_flags = O_PATH | O_DIRECTORY;

enum class MissingFolders : bool { refuse, make };

[[noreturn]] void refuse_escape(std::string_view how) {
  throw Error(Code::permission_denied, "only files under the data directory can be reached, and " + std::string(how));
}

std::optional<std::string> link_target(int folder, const std::string& name) {
  std::array<char, PATH_MAX> target{};
  const ssize_t size = readlinkat(folder, name.c_str(), target.data(), target.size());
  if (size < 0) return {};
  return std::string(target.data(), static_cast<std::size_t>(size));
}

/// Follows a path from the root, to the folder and the name at which it ends.
class PathWalk {
 public:
  PathWalk(int root, const std::string& path, MissingFolders missing) : root_(root) {
    if (path.size() >= PATH_MAX) throw file_error("open the file", ENAMETOOLONG);
    if (path.find('\0') != std::string::npos) throw Error(Code::invalid_argument, "a path cannot hold a null byte");
    if (path.starts_with('/')) refuse_escape("the path must be relative to it");
    insert(path);
    while (!remaining_.empty()) {
      std::string name = std::move(remaining_.back());
      remaining_.pop_back();
      if (name.empty() || name == ".") continue;
      if (name == "..") {
        go_up();
      } else if (const std::optional<std::string> target = link_target(folder(), name)) {
        follow(*target);
      } else if (!remaining_.empty()) {
        go_down(name, missing);
      } else {
        name_ = std::move(name);
        return;
      }
    }
  }

  int folder() const noexcept { return entered_.empty() ? root_ : entered_.back().descriptor(); }
  /// Throws if the path ends at a folder.
  const std::string& name() const {
    if (name_.empty()) throw file_error("open the file", EISDIR);
    return name_;
  }

 private:
  void insert(std::string_view path) {
    for (std::size_t slash = path.rfind('/'); slash != std::string_view::npos; slash = path.rfind('/')) {
      remaining_.emplace_back(path.substr(slash + 1));
      path = path.substr(0, slash);
    }
    remaining_.emplace_back(path);
  }

  void follow(const std::string& target) {
    constexpr int most_links = 40;
    if (++links_ > most_links) throw file_error("open the file", ELOOP);
    last_link_ = target;
    if (target.starts_with('/')) refuse_link("is absolute");
    insert(target);
  }

  void go_up() {
    if (entered_.empty() && links_ == 0) refuse_escape("'..' leads out of it");
    if (entered_.empty()) refuse_link("leads out of it");
    entered_.pop_back();
  }

  /// A model hub's cache keeps each snapshot's files as links into a folder beside the snapshots.
  [[noreturn]] void refuse_link(const std::string& why) const {
    refuse_escape(
        "a link on the way " + why + " (to " + quote(last_link_) +
        "): copy the file in, or choose a data directory (--data-dir) that holds both ends of a relative link");
  }

  void go_down(const std::string& name, MissingFolders missing) {
    // Make no folder while a `..` remains, because the path may yet be refused and should then leave nothing behind.
    if (missing == MissingFolders::make && std::ranges::find(remaining_, "..") == remaining_.end()) {
      if (mkdirat(folder(), name.c_str(), 0777) == 0) {
        sync_folder(folder());
      } else if (errno != EEXIST) {
        throw file_error("create its folder");
      }
    }
    entered_.emplace_back(folder(), name, folder_flags | O_NOFOLLOW);
  }

  int root_;
  std::vector<File> entered_;
  std::vector<std::string> remaining_;  // path components, with the next one at the back
  int links_ = 0;
  std::string last_link_;
  std::string name_;
};

File open_root(const std::string& path) {
  const int descriptor = open(path.c_str(), folder_flags | O_CLOEXEC);
  if (descriptor >= 0) return File(descriptor);
  const Error error = file_error("open the data directory");
  throw in_file(path, error);
}

}  // namespace

File open_regular(int folder, const std::string& name, int flags) {
  // Opening a pipe would otherwise wait for a writer.
  File file(folder, name, O_RDONLY | O_NONBLOCK | O_NOCTTY | flags);
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0) throw file_error("open the file");
  if (!S_ISREG(status.st_mode)) throw Error(Code::invalid_argument, "this is not a regular file");
  return file;
}

std::vector<std::string> names_in(File folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(fdopendir(folder.descriptor()), closedir);
  if (!stream) throw file_error("read the folder");
  folder.release();
  std::vector<std::string> names;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  while (const dirent* entry = readdir(stream.get())) names.emplace_back(static_cast<const char*>(entry->d_name));
  std::ranges::sort(names);
  return names;
}

DataDir::DataDir(const std::string& path) : root_(open_root(path)) {}

File DataDir::open(const std::string& path) const {
  const PathWalk walk(root_.descriptor(), path, MissingFolders::refuse);
  return open_regular(walk.folder(), walk.name(), O_NOFOLLOW);
}

File DataDir::open_folder(const std::string& path) const {
  const PathWalk walk(root_.descriptor(), path.empty() ? "." : path + "/.", MissingFolders::refuse);
  return {walk.folder(), ".", O_RDONLY | O_DIRECTORY};
}

void DataDir::replace(const std::string& path, const WriteFile& write) const {
  const PathWalk walk(root_.descriptor(), path, MissingFolders::make);
  replace_file(walk.folder(), walk.name(), write);
}

}  // namespace coterie::detail
