#pragma once

#include <coterie/client/site.hpp>

#include <array>
#include <map>
#include <string>
#include <vector>

namespace coterie::detail {

/// Numbers the lines from which a context's ops are issued. An instruction carries the number and a failure brings it
/// back, so that nothing is kept for each op, and no text is sent. Zero is no line.
class Sites {
 public:
  std::uint32_t number_of(CallSite site) {
    if (site.file == nullptr) return site.after && last_ != 0 ? last_ | after_bit : 0;
    Recent& recent = recent_[site.line % recent_.size()];
    if (recent.file != site.file || recent.line != site.line)
      recent = {site.file, site.line, number_in({}, {site.file, site.line})};
    last_ = recent.number;
    return last_;
  }
  /// For an op of a traced function.
  std::uint32_t number_in(std::string_view function, CallSite site);

  /// As `Error::where` gives it.
  std::string text_of(std::uint32_t number) const;

 private:
  static constexpr std::uint32_t after_bit = 1U << 31U;

  struct Recent {
    const char* file = nullptr;
    std::uint32_t line = 0, number = 0;
  };

  std::array<Recent, 64> recent_{};
  std::uint32_t last_ = 0;
  /// By the line and the function.
  using Numbers = std::map<std::pair<std::string, std::string>, std::uint32_t>;
  Numbers numbers_;
  std::vector<Numbers::const_iterator> by_number_;
};

}  // namespace coterie::detail
