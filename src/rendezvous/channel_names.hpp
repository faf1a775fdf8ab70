#pragma once

#include <cstddef>
#include <string>

#include "base/text.hpp"

namespace coterie::detail {

/// Names the first few of any number of channels, as in `channel 'a'` or `channels 'a', 'b', 'c' and 2 more`.
class ChannelNames {
 public:
  void add(const std::string& name) {
    if (count_ < most) listed_ += (count_ == 0 ? "" : ", ") + quote(name);
    ++count_;
  }

  /// Empty if there is none.
  std::string str() const {
    if (count_ == 0) return {};
    return (count_ == 1 ? "channel " : "channels ") + listed_ +
           (count_ > most ? " and " + std::to_string(count_ - most) + " more" : "");
  }

 private:
  static constexpr std::size_t most = 3;

  std::size_t count_ = 0;
  std::string listed_;
};

}  // namespace coterie::detail
