// libFuzzer's way into the targets. It passes over arguments that start with `--`, so these two are ours:
//
//   --target=NAME   the target to run; without one, the names are listed
//   --prepare=DIR   writes the target's seeds into DIR/corpus/ and its dictionary to DIR/words, and then goes on

#include "base/text.hpp"
#include "fuzz/target.hpp"

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>

namespace {

void (*chosen)(std::string_view) = nullptr;

std::string_view option(std::span<char*> arguments, std::string_view prefix) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(prefix)) return argument.substr(prefix.size());
  }
  return {};
}

void prepare(const fuzz::Target& target, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder / "corpus");
  int number = 0;
  for (const std::string& seed : target.seeds()) {
    std::ofstream(folder / "corpus" / ("seed" + std::to_string(number++)), std::ios::binary) << seed;
  }
  std::ofstream words(folder / "words");
  for (const std::string_view word : target.words) {
    std::string escaped;
    for (const char c : word) coterie::detail::append_escaped(escaped, c);
    words << '"' << escaped << "\"\n";
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-non-const-parameter): libFuzzer fixes these signatures
extern "C" int LLVMFuzzerInitialize(int* count, char*** values) {
  const std::span arguments(*values, static_cast<std::size_t>(*count));
  const std::string_view name = option(arguments, "--target=");
  for (const fuzz::Target& target : fuzz::targets()) {
    if (target.name != name) continue;
    if (const std::string_view folder = option(arguments, "--prepare="); !folder.empty()) prepare(target, folder);
    chosen = target.run;
    return 0;
  }
  for (const fuzz::Target& target : fuzz::targets()) std::puts(std::string(target.name).c_str());
  (void)std::fflush(stdout);
  std::_Exit(name.empty() ? 0 : 2);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming, readability-non-const-parameter)
