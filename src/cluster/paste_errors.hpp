#pragma once

// What editors, word processors and pasting do to a cluster's text. The readers refuse it all; this names the cause.

#include <cstddef>
#include <string_view>

namespace coterie::detail {

/// Throws `invalid_argument` if the text is inside something else: a code fence, quotes, a shell's assignment or RTF.
void check_unwrapped(std::string_view text);

/// Of the line on which `part`, which lies in `text`, begins.
std::size_t line_number(std::string_view text, std::string_view part);

/// Whether it is all printable ASCII, tabs and line breaks.
bool is_plain(std::string_view text);
/// Throws `invalid_argument`: `where` has the first character of `text`, from `from` on, that is not plain.
[[noreturn]] void refuse_character(std::string_view where, std::string_view text, std::size_t from = 0);

}  // namespace coterie::detail
