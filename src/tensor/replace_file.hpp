#pragma once

#include <functional>
#include <string>

namespace coterie::detail {

using WriteFile = std::function<void(int descriptor)>;

/// Makes `name` in the open `folder` a file of what `write` writes, and blocks until it is on the disk. A reader, or a
/// crash, finds the old file or the whole new one, which inherits its permissions. No link is ever followed.
void replace_file(int folder, const std::string& name, const WriteFile& write);

/// Puts the folder's list of names on the disk, if that can be done: what it lists has happened either way.
void sync_folder(int folder) noexcept;

}  // namespace coterie::detail
