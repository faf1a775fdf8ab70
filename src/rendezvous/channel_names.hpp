#pragma once

#include <cstddef>
#include <ranges>
#include <set>
#include <string>

#include "base/text.hpp"

namespace coterie::detail {

/// Names the first few of any number of channels, as in `channel 'a'` or `channels 'a', 'b', 'c' and others`.
class ChannelNames {
 public:
  void add(const std::string& name) {
    if (names_.size() <= most) names_.insert(name);
  }

  /// Empty if there is none.
  std::string str() const {
    std::string text;
    for (const std::string& name : names_ | std::views::take(most)) text += (text.empty() ? "" : ", ") + quote(name);
    if (text.empty()) return text;
    return (names_.size() == 1 ? "channel " : "channels ") + text + (names_.size() > most ? " and others" : "");
  }

 private:
  static constexpr std::size_t most = 3;

  std::set<std::string> names_;
};

}  // namespace coterie::detail
