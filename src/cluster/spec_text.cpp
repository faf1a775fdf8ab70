// Decodes a cluster's bytes, as an editor or a shell left them, and passes the text to the reader for its format.

#include <filesystem>
#include <string>
#include <system_error>

#include "base/file.hpp"
#include "base/refuse.hpp"
#include "base/text.hpp"
#include "cluster/paste_errors.hpp"
#include "cluster/spec_formats.hpp"

namespace coterie {
namespace {

/// Converts UTF-16 to UTF-8. Surrogates become `?`: every valid field is ASCII, so other characters matter only in
/// error messages.
std::string from_utf16(std::string_view bytes, bool little_endian) {
  if (bytes.size() % 2 != 0) detail::refuse("the cluster is UTF-16, but ends in half a character");
  std::string text;
  for (std::size_t i = 0; i < bytes.size(); i += 2) {
    const unsigned low = static_cast<unsigned char>(bytes[little_endian ? i : i + 1]);
    const unsigned high = static_cast<unsigned char>(bytes[little_endian ? i + 1 : i]);
    const unsigned unit = (high << 8U) | low;
    const auto six_bits = [&](unsigned shift) { return static_cast<char>(0x80U | ((unit >> shift) & 0x3fU)); };
    if (unit < 0x80) {
      text += static_cast<char>(unit);
    } else if (unit < 0x800) {
      text += {static_cast<char>(0xc0U | (unit >> 6U)), six_bits(0)};
    } else if (unit < 0xd800 || unit > 0xdfff) {
      text += {static_cast<char>(0xe0U | (unit >> 12U)), six_bits(6), six_bits(0)};
    } else {
      text += '?';
    }
  }
  return text;
}

std::string decode(std::string_view bytes, std::size_t max_bytes) {
  if (bytes.size() > max_bytes) {
    detail::refuse("the cluster is longer than the limit of {} bytes (max_bytes)", max_bytes);
  }
  std::string text;
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    text = from_utf16(bytes.substr(2), bytes[0] == '\xff');
  } else if (bytes.size() >= 2 && (bytes[0] == 0) != (bytes[1] == 0)) {
    text = from_utf16(bytes, bytes[1] == 0);
  } else {
    text = bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0);
  }
  // The JSON library would take a zero byte for the end of the text, and ignore the rest.
  if (text.find('\0') != std::string::npos) {
    detail::refuse("the cluster holds a zero byte, so it is neither UTF-8 nor UTF-16 text");
  }
  detail::check_unwrapped(text);
  return text;
}

bool is_json(std::string_view text) {
  text = detail::trim(text);
  const bool list = text.starts_with('[') && !text.starts_with("[:");
  return list || text.starts_with('{') || text.starts_with("//") || text.starts_with("/*");
}

void check_whole(const ClusterSpec& cluster) {
  if (cluster.empty()) detail::refuse("the cluster has no task: list some, as in worker=HOST:PORT,HOST:PORT");
  cluster.validate();
}

/// Whether `spec` is meant as a path, so that a missing file is reported as one, and not as a malformed cluster.
bool is_path(std::string_view spec) {
  if (spec.find('\0') != std::string_view::npos || detail::trim(spec).empty()) return false;
  std::error_code ignored;
  if (std::filesystem::exists(spec, ignored)) return true;
  if (spec.find_first_of("{[:") != std::string_view::npos) return false;
  return spec.find('=') == std::string_view::npos || spec.find('/') != std::string_view::npos;
}

}  // namespace

ClusterSpec SpecReader::parse(std::string_view text) const {
  const std::string decoded = decode(text, max_bytes);
  ClusterSpec cluster =
      is_json(decoded) ? detail::read_json_cluster(decoded, max_tasks) : detail::read_short_form(decoded, max_tasks);
  check_whole(cluster);
  return cluster;
}

ClusterSpec SpecReader::load(std::string_view spec) const {
  if (!is_path(spec)) return parse(spec);
  const std::string path(spec);
  try {
    return parse(detail::read_start_of_file(path, max_bytes));
  } catch (const Error& error) {
    throw detail::in_file(path, error);
  }
}

TfConfig SpecReader::parse_tf_config(std::string_view json) const {
  TfConfig config = detail::read_tf_config(decode(json, max_bytes), max_tasks);
  check_whole(config.cluster);
  return config;
}

ClusterSpec ClusterSpec::parse(std::string_view text) { return SpecReader().parse(text); }
ClusterSpec ClusterSpec::load(std::string_view spec) { return SpecReader().load(spec); }
TfConfig TfConfig::parse(std::string_view json) { return SpecReader().parse_tf_config(json); }

}  // namespace coterie
