#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/client/site.hpp>
#include <coterie/tensor/shape.hpp>

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace coterie::ops {

/// Axes or extents, which unlike a `Shape`'s may be negative: one integer, a braced list or a range.
struct Integers {
  template <std::integral T>
  Integers(T one, detail::CallSite caller = detail::CallSite::here())
      : values{static_cast<std::int64_t>(one)}, site(caller) {}
  Integers(std::initializer_list<detail::Extent> list, detail::CallSite caller = detail::CallSite::here())
      : site(caller) {
    for (const detail::Extent integer : list) values.push_back(integer.value);
  }
  template <detail::IntegerRange R>
  Integers(const R& range, detail::CallSite caller = detail::CallSite::here())
      : values(std::begin(range), std::end(range)), site(caller) {}

  /// The numbers, in the order given.
  std::vector<std::int64_t> values;
  /// For the library: the line that an op's error names.
  detail::CallSite site;
};

}  // namespace coterie::ops
