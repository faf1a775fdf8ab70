#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/kernel/registry.hpp>

#include <filesystem>

namespace coterie {

/// Adds `Load` and `Save`, which read and write `.npy` and `.safetensors` files under `data_dir` and nowhere else.
/// `Context::save` and `Context::restore` need this too. Every client of the server can then read and replace those
/// files.
///
/// The folder is opened now and kept, so a later change of its name or of the working directory does not matter. Throws
/// `not_found` or `permission_denied` if it cannot be opened, and `already_exists` if either op's name is taken.
void add_file_ops(Registry& ops, const std::filesystem::path& data_dir);

}  // namespace coterie
