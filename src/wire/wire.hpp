#pragma once

// What the codecs of both planes share.

#include "cluster/view.hpp"

#include <string>
#include <vector>

#include "wire/capnp.hpp"

#include <common.capnp.h>

namespace coterie::detail {

inline capnp::Text::Reader to_wire(const std::string& text) { return {text.c_str(), text.size()}; }
inline std::string from_wire(capnp::Text::Reader text) { return {text.cStr(), text.size()}; }

/// A kernel may throw any text, and a report of many failures must still fit a frame.
inline constexpr std::size_t longest_text = 8192;

inline void write_error(wire::Error::Builder to, const Error& error, std::uint64_t origin = 0) {
  to.setCode(static_cast<std::uint8_t>(error.code()));
  to.setMessage(to_wire(error.message().substr(0, longest_text)));
  to.setTask(to_wire(error.task().substr(0, longest_text)));
  to.setOp(to_wire(error.op().substr(0, longest_text)));
  to.setOrigin(origin);
}

inline Error read_error(wire::Error::Reader from) {
  const Code code = from.getCode() < static_cast<std::uint8_t>(Code::unknown) ? Code{from.getCode()} : Code::unknown;
  return {code, from_wire(from.getMessage()), from_wire(from.getTask()), from_wire(from.getOp())};
}

template <class T, class Memory>
kj::ArrayPtr<const T> to_wire(const std::vector<T, Memory>& list) {
  return {list.data(), list.size()};
}

template <class T, class Numbers = std::vector<T>, class Reader>
Numbers read_numbers(Reader from) {
  Numbers numbers(from.size());
  for (unsigned i = 0; i < from.size(); ++i) numbers[i] = from[i];
  return numbers;
}

}  // namespace coterie::detail
