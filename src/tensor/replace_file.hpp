#pragma once

#include <functional>
#include <string>

namespace coterie::detail {

using WriteFile = std::function<void(int descriptor)>;

/// Makes `name` in the open `folder` a file of what `write` writes, and blocks until it is on the disk. A reader, or a
/// crash, finds the old file or the whole new one, which inherits its permissions. No link is ever followed.
void replace_file(int folder, const std::string& name, const WriteFile& write);

/// Flushes the folder's entries to the disk. Errors are ignored, because the change to the folder has happened either
/// way.
void sync_folder(int folder) noexcept;

}  // namespace coterie::detail
