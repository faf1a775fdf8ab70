#include "cluster/paste_errors.hpp"

#include <coterie/base/error.hpp>

#include <algorithm>
#include <array>

#include "base/refuse.hpp"
#include "base/text.hpp"

namespace coterie::detail {
namespace {

/// A range of characters, in UTF-8, that look like ASCII or like nothing.
struct Lookalike {
  std::string_view first, last, name;
};

constexpr std::array lookalikes{
    Lookalike{"\u00a0", "\u00a0", "a non-breaking space"}, Lookalike{"\u202f", "\u202f", "a non-breaking space"},
    Lookalike{"\u2000", "\u200a", "a typographic space"},  Lookalike{"\u200b", "\u200f", "an invisible character"},
    Lookalike{"\u00ad", "\u00ad", "an invisible hyphen"},  Lookalike{"\u2010", "\u2015", "a typographic dash"},
    Lookalike{"\u2018", "\u201f", "a curly quote"},        Lookalike{"\ufeff", "\ufeff", "a stray byte-order mark"},
    Lookalike{"\u3000", "\u3000", "a full-width space"},   Lookalike{"\uff01", "\uff5e", "a full-width character"}};

bool is_plain_character(char c) { return (c >= ' ' && c <= '~') || c == '\t' || c == '\r' || c == '\n'; }

std::string_view name_first_character(std::string_view text) {
  if (static_cast<unsigned char>(text.front()) < 0x80) return "a control character";
  for (const Lookalike& kind : lookalikes) {
    const std::string_view bytes = text.substr(0, kind.first.size());
    if (bytes >= kind.first && bytes <= kind.last) return kind.name;
  }
  return "a character that is not ASCII";
}

bool is_assignment(std::string_view text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos || text.substr(0, equals).find_first_of("{[\"#/") != std::string_view::npos) {
    return false;
  }
  const std::string_view value = trim(text.substr(equals + 1));
  return value.starts_with('{') || value.starts_with("'{") || value.starts_with("\"{");
}

}  // namespace

void check_unwrapped(std::string_view text) {
  const auto refuse_if = [](bool wrapped, std::string_view why) {
    if (wrapped) refuse("the cluster is {}", why);
  };
  text = trim(text);
  refuse_if(text.starts_with("```"), "inside a Markdown code fence: remove the lines with ```");
  refuse_if(text.starts_with("{\\rtf"), "saved as rich text (RTF): save it as plain text");
  refuse_if(text.starts_with('\'') || text.starts_with('"'), "inside quotes: remove them, and any escapes they needed");
  refuse_if(is_assignment(text), "a shell's assignment: keep only the JSON after the '='");
}

std::size_t line_number(std::string_view text, std::string_view part) {
  const std::string_view before = text.substr(0, static_cast<std::size_t>(part.data() - text.data()));
  return 1 + static_cast<std::size_t>(std::max(std::ranges::count(before, '\n'), std::ranges::count(before, '\r')));
}

bool is_plain(std::string_view text) { return std::ranges::all_of(text, is_plain_character); }

void refuse_character(std::string_view where, std::string_view text, std::size_t from) {
  const auto plain =
      static_cast<std::size_t>(std::find_if_not(text.begin() + from, text.end(), is_plain_character) - text.begin());
  constexpr std::size_t context = 30;
  const std::string_view before = text.substr(plain - std::min(plain, context), std::min(plain, context));
  refuse("{} has {} {}: remove it, or retype it in plain ASCII", where, name_first_character(text.substr(plain)),
         plain == 0 ? "at its start" : "after " + quote(before));
}

}  // namespace coterie::detail
