#pragma once

// Diagnoses the damage that editors, word processors and pasting do to a cluster's text. The readers would refuse such
// text anyway; these functions name the cause.

#include <cstddef>
#include <string_view>

namespace coterie::detail {

/// Throws `invalid_argument` if the text is inside something else: a code fence, quotes, a shell's assignment or RTF.
void check_unwrapped(std::string_view text);

/// The number of the line on which `part`, which lies in `text`, begins.
std::size_t line_number(std::string_view text, std::string_view part);

/// Whether `text` is all printable ASCII, tabs and line breaks.
bool is_plain(std::string_view text);
/// Throws `invalid_argument`, saying that `where` has a bad character: the first in `text`, from index `from` on, that
/// `is_plain` refuses.
[[noreturn]] void refuse_character(std::string_view where, std::string_view text, std::size_t from = 0);

}  // namespace coterie::detail
