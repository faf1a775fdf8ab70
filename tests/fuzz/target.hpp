#pragma once

// A target feeds bytes to one parser, and aborts if the answer breaks a rule. Any exception that leaves it is a fault.

#include <coterie/base/error.hpp>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fuzz {

using Strings = std::vector<std::string>;

struct Target {
  std::string_view name;
  void (*run)(std::string_view input);
  /// Inputs to start from, most of them sound.
  Strings (*seeds)();
  /// Its dictionary.
  std::vector<std::string_view> words;
};

Target device_names();
Target cluster_specs();
Target slurm_lists();
Target npy();
Target safetensors();
Target values();
Target handshake();
Target frames();
Target graphs();

inline std::vector<Target> targets() {
  return {device_names(), cluster_specs(), slurm_lists(), npy(),   safetensors(),
          values(),       handshake(),     frames(),      graphs()};
}

inline void require(bool holds, std::string_view rule, std::string_view detail = {}) {
  if (holds) return;
  (void)std::fprintf(stderr, "broken rule: %s\n%s\n", std::string(rule).c_str(), std::string(detail).c_str());
  std::abort();
}

/// What `read` returns, or nothing if it refuses: with one of `codes`, and in words that are safe to show.
template <class Read>
auto unless_refused(std::initializer_list<coterie::Code> codes, Read read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const coterie::Error& error) {
    const std::string& text = error.message();
    require(std::ranges::find(codes, error.code()) != codes.end(), "a refusal has a documented code", text);
    require(!text.empty() && std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; }),
            "a refusal is printable", text);
    return {};
  }
}

}  // namespace fuzz
