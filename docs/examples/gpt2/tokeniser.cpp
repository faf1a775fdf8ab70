#include "tokeniser.hpp"

#include <memory>
#include <stdexcept>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "json_file.hpp"

namespace {

/// The file spells each byte as a visible character: itself where it is one, and else the next from U+0100 on.
std::string bytes_of(std::string_view spelling) {
  static const std::string hidden = [] {
    std::string bytes;
    for (int byte = 0; byte < 256; ++byte) {
      if (byte <= 0x20 || (byte >= 0x7f && byte <= 0xa0) || byte == 0xad) bytes += static_cast<char>(byte);
    }
    return bytes;
  }();
  std::string bytes;
  for (std::size_t i = 0; i < spelling.size(); ++i) {
    unsigned code = static_cast<unsigned char>(spelling[i]);
    if (code >= 0x80) code = ((code & 0x3fU) << 6U) | (static_cast<unsigned char>(spelling.at(++i)) & 0x3fU);
    if (code >= 256 + hidden.size()) throw std::runtime_error("the tokeniser is no byte-level BPE, as GPT-2's is");
    bytes += code < 256 ? static_cast<char>(code) : hidden[code - 256];
  }
  return bytes;
}

/// Cuts text where GPT-2 never merges: between letters, digits and other signs, each with the space before them.
std::vector<std::string_view> words_of(std::string_view text) {
  const std::string_view pattern = R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  int error = 0;
  PCRE2_SIZE error_at = 0;
  const std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_UTF | PCRE2_UCP, &error,
                    &error_at, nullptr),
      pcre2_code_free);
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(pcre2_match_data_create(1, nullptr),
                                                                             pcre2_match_data_free);
  std::vector<std::string_view> words;
  for (std::size_t at = 0; at < text.size(); at += words.back().size()) {
    if (pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at, 0, match.get(), nullptr) <
        0)
      throw std::invalid_argument("the prompt is not UTF-8");
    words.push_back(text.substr(at, pcre2_get_ovector_pointer(match.get())[1] - at));
  }
  return words;
}

}  // namespace

Tokeniser::Tokeniser(const std::filesystem::path& file) {
  read_json(file, [this](const nlohmann::json& json) {
    for (const auto& added : json.at("added_tokens")) special_[added.at("content")] = added.at("id");
    for (const auto& [text, token] : special_) texts_[token] = text;
    for (const auto& entry : json.at("model").at("vocab").items()) {
      const std::int64_t token = entry.value();
      if (texts_.contains(token)) continue;
      texts_[token] = bytes_of(entry.key());
      tokens_[texts_[token]] = token;
    }
    for (const auto& merge : json.at("model").at("merges")) {
      // Older files have one string with a space in it.
      const std::string both = merge.is_string()
                                   ? merge.get<std::string>()
                                   : merge.at(0).get<std::string>() + ' ' + merge.at(1).get<std::string>();
      const std::size_t space = both.find(' ');
      ranks_.emplace(std::pair(bytes_of(both.substr(0, space)), bytes_of(both.substr(space + 1))), ranks_.size());
    }
  });
}

std::vector<std::int64_t> Tokeniser::encode(std::string_view text) const {
  std::vector<std::int64_t> tokens;
  while (!text.empty()) {
    std::size_t plain = text.size();
    auto next = special_.end();
    for (auto special = special_.begin(); special != special_.end(); ++special) {
      const std::size_t at = text.find(special->first);
      if (at > plain || special->first.empty()) continue;
      plain = at;
      next = special;
    }
    encode_plain(text.substr(0, plain), tokens);
    if (next == special_.end()) break;
    tokens.push_back(next->second);
    text.remove_prefix(plain + next->first.size());
  }
  return tokens;
}

void Tokeniser::encode_plain(std::string_view text, std::vector<std::int64_t>& tokens) const {
  for (const std::string_view word : words_of(text)) encode_word(word, tokens);
}

void Tokeniser::encode_word(std::string_view word, std::vector<std::int64_t>& tokens) const {
  std::vector<std::string> pieces;
  for (const char byte : word) pieces.emplace_back(1, byte);
  for (;;) {
    std::pair<std::size_t, std::ptrdiff_t> best{SIZE_MAX, 0};  // the rank, and the place of the second piece
    for (auto piece = pieces.begin() + 1; piece != pieces.end(); ++piece) {
      const auto merge = ranks_.find({*(piece - 1), *piece});
      if (merge != ranks_.end()) best = std::min(best, std::pair(merge->second, piece - pieces.begin()));
    }
    if (best.second == 0) break;
    const auto second = pieces.begin() + best.second;
    *(second - 1) += *second;
    pieces.erase(second);
  }
  for (const std::string& piece : pieces) {
    if (!tokens_.contains(piece)) throw std::runtime_error("the vocabulary has no token for '" + piece + "'");
    tokens.push_back(tokens_.at(piece));
  }
}

std::string Tokeniser::decode(std::int64_t token) const {
  const auto found = texts_.find(token);
  return found != texts_.end() ? found->second : "";
}
