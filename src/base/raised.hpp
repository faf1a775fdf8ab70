#pragma once

#include <utility>

namespace coterie::detail {

/// Sets a flag for as long as it exists.
class Raised {
 public:
  explicit Raised(bool& flag) noexcept : flag_(flag), before_(std::exchange(flag, true)) {}
  Raised(const Raised&) = delete;
  Raised& operator=(const Raised&) = delete;
  ~Raised() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

}  // namespace coterie::detail
