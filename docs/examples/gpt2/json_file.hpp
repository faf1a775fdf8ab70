#pragma once

#include <filesystem>
#include <fstream>
#include <stdexcept>

#include <nlohmann/json.hpp>

/// Calls `use` with what the file holds, and names the file in any error.
template <class Use>
void read_json(const std::filesystem::path& path, const Use& use) {
  std::ifstream file(path);
  try {
    if (!file) throw std::runtime_error("cannot open the file");
    use(nlohmann::json::parse(file));
  } catch (const std::exception& error) {
    throw std::runtime_error(path.string() + ": " + error.what());
  }
}
