#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

/// GPT-2's byte-pair encoding, from the `tokenizer.json` of a model's folder.
class Tokeniser {
 public:
  explicit Tokeniser(const std::filesystem::path& file);

  /// Throws unless `text` is UTF-8.
  std::vector<std::int64_t> encode(std::string_view text) const;
  /// The token's bytes, which may be only a part of a character.
  std::string decode(std::int64_t token) const;

 private:
  void encode_plain(std::string_view text, std::vector<std::int64_t>& tokens) const;
  void encode_word(std::string_view word, std::vector<std::int64_t>& tokens) const;

  std::unordered_map<std::string, std::int64_t> tokens_;
  std::unordered_map<std::int64_t, std::string> texts_;
  /// The pair with the lowest rank is merged first.
  std::map<std::pair<std::string, std::string>, std::size_t> ranks_;
  /// Such as `<|endoftext|>`, which are never cut up.
  std::map<std::string, std::int64_t> special_;
};
