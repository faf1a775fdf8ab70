#include "tensor/npy_header.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "tensor/formats.hpp"

namespace coterie::detail {
namespace {

constexpr std::size_t longest_header = std::size_t{1} << 20U;
constexpr std::size_t length_offset = npy_magic.size() + 2;

/// NumPy's kind and size for each dtype, in the enumeration's order. NumPy has none for bf16.
constexpr std::array<std::string_view, dtype_count> type_codes{"b1", "i1", "i2", "i4", "i8", "u1", "u2",
                                                               "u4", "u8", "f2", "",   "f4", "f8"};

/// Where the header's text begins: after a length of two bytes in version 1, and of four in the others.
constexpr std::size_t text_offset(int version) { return length_offset + (version == 1 ? 2 : 4); }

[[noreturn]] void truncated() { refuse<Code::data_loss>("the file is truncated: it ends inside its .npy header"); }

[[noreturn]] void unsupported(std::string_view what) {
  refuse<Code::unimplemented>(
      "the array holds {}; a tensor holds only booleans, integers, float16, "
      "float32 or float64, so convert it with astype",
      what);
}

std::string_view describe_type(std::string_view code) {
  if (code == "V2") return "raw bytes, perhaps bfloat16";
  constexpr std::array<std::pair<char, std::string_view>, 8> kinds{{{'c', "complex numbers"},
                                                                    {'f', "extended-precision numbers"},
                                                                    {'m', "time differences"},
                                                                    {'M', "dates"},
                                                                    {'O', "pickled Python objects"},
                                                                    {'S', "byte strings"},
                                                                    {'U', "strings"},
                                                                    {'V', "raw bytes"}}};
  for (const auto& [kind, name] : kinds) {
    if (code.starts_with(kind)) return name;
  }
  return "an unknown type";
}

/// Reads the Python literal `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
class DictReader {
 public:
  explicit DictReader(std::string_view text) : rest_(text) {}

  NpyHeader read() {
    constexpr std::array<std::string_view, 3> keys{"descr", "fortran_order", "shape"};
    std::array<bool, keys.size()> seen{};
    expect("{");
    while (!skip("}")) {
      const std::string_view key = string();
      const auto which = static_cast<std::size_t>(std::find(keys.begin(), keys.end(), key) - keys.begin());
      if (which == keys.size()) malformed(fmt::format("key {} is unknown", quote(key)));
      if (std::exchange(seen[which], true)) malformed(fmt::format("key {} is given twice", quote(key)));
      expect(":");
      if (key == "descr") read_type();
      if (key == "fortran_order") read_order();
      if (key == "shape") read_shape();
      if (!skip(",") && !rest_.starts_with('}')) expected("',' or '}'");
    }
    if (!trim(rest_).empty()) expected("only spaces after '}'");
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (!seen[i]) malformed(fmt::format("key '{}' is missing", keys[i]));
    }
    return header_;
  }

 private:
  void read_type() {
    if (skip("[") || skip("(")) unsupported("records (a structured dtype)");
    const std::string_view descr = string();
    std::string_view code = descr;
    if (descr.starts_with('<')) header_.endian = std::endian::little;
    if (descr.starts_with('>')) header_.endian = std::endian::big;
    if (descr.find_first_of("<>|=") == 0) code.remove_prefix(1);
    if (code == "?") code = "b1";
    const auto which = std::find(type_codes.begin(), type_codes.end(), code) - type_codes.begin();
    if (code.empty() || std::cmp_equal(which, dtype_count)) {
      unsupported(fmt::format("{} (dtype {})", describe_type(code), quote(descr)));
    }
    header_.dtype = static_cast<DType>(which);
  }

  void read_order() {
    if (skip("True")) {
      header_.order = Order::column_major;
    } else if (!skip("False")) {
      expected("True or False");
    }
  }

  void read_shape() {
    expect("(");
    while (!skip(")")) {
      const std::string_view digits = rest_.substr(0, rest_.find_first_not_of("0123456789"));
      const auto extent = parse_digits<std::int64_t>(digits);
      if (!extent) expected("an extent from 0 to 2^59");
      rest_.remove_prefix(digits.size());
      skip("L");  // Python 2's long integers
      try {
        header_.shape.push_back(*extent);
      } catch (const Error& error) {
        throw Error(header_.shape.rank() == Shape::max_rank ? Code::unimplemented : Code::data_loss, error.message());
      }
      if (!skip(",") && !rest_.starts_with(')')) expected("',' or ')'");
    }
  }

  std::string_view string() {
    const char mark = skip("\"") ? '"' : '\'';
    if (mark == '\'') expect("'");
    const std::size_t end = rest_.find(mark);
    if (end == std::string_view::npos) expected("a closing quote");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool skip(std::string_view token) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!skip(token)) expected(quote(token));
  }

  [[noreturn]] void expected(std::string_view what) const {
    malformed(fmt::format("expected {}, but found {}", what, rest_.empty() ? "its end" : quote(rest_.substr(0, 24))));
  }

  [[noreturn]] static void malformed(std::string_view why) {
    refuse<Code::data_loss>("the .npy header is malformed: {}", why);
  }

  std::string_view rest_;
  NpyHeader header_;
};

}  // namespace

std::size_t npy_header_size(std::string_view prefix) {
  if (prefix.empty()) refuse<Code::data_loss>("the file is empty");
  if (!npy_magic.starts_with(prefix.substr(0, npy_magic.size()))) {
    refuse_lfs_pointer(prefix);
    std::string why = fmt::format("it begins {}", quote(prefix.substr(0, npy_prefix_size)));
    if (prefix.starts_with("PK")) why = "it is a zip archive, as .npz files are; unzip it first";
    if (prefix.starts_with("\x1f\x8b")) why = "it is compressed with gzip; decompress it first";
    throw Error(Code::data_loss, "this is no .npy file: " + why);
  }
  if (prefix.size() < npy_prefix_size) truncated();

  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(prefix[i]); };
  const int version = byte(npy_magic.size());
  const int minor = byte(npy_magic.size() + 1);
  if (version < 1 || version > 3 || minor != 0) {
    refuse<Code::unimplemented>(".npy format version {}.{} is not one of 1.0 to 3.0", version, minor);
  }
  std::size_t length = 0;
  for (std::size_t i = text_offset(version); i-- > length_offset;) length = length << 8U | byte(i);
  const std::size_t size = text_offset(version) + length;
  if (size < npy_prefix_size || size > longest_header) {
    refuse<Code::data_loss>("the .npy header is malformed: it claims to be {} bytes long", length);
  }
  return size;
}

NpyHeader parse_npy_header(std::string_view bytes) {
  const std::size_t size = npy_header_size(bytes);
  if (bytes.size() < size) truncated();
  return DictReader(bytes.substr(0, size).substr(text_offset(bytes[npy_magic.size()]))).read();
}

std::string print_npy_header(const NpyHeader& header, int version) {
  if (version < 1 || version > 3) refuse("the .npy format has versions 1, 2 and 3, but no {}", version);
  if (header.dtype == DType::bf16) refuse("the .npy format has no bf16: Cast the tensor to f32, which loses nothing");
  char endian = header.endian == std::endian::little ? '<' : '>';
  if (size_of(header.dtype) == 1) endian = '|';
  std::string text = fmt::format(
      "{{'descr': '{}{}', 'fortran_order': {}, 'shape': ({}{}), }}", endian,
      type_codes[static_cast<std::size_t>(header.dtype)], header.order == Order::column_major ? "True" : "False",
      fmt::join(header.shape.begin(), header.shape.end(), ", "), header.shape.rank() == 1 ? "," : "");
  // Pad the header to a multiple of 64 bytes, so that the data is aligned and can be mapped into memory.
  while ((text_offset(version) + text.size() + 1) % 64 != 0) text += ' ';
  text += '\n';

  std::string bytes(npy_magic);
  bytes += {static_cast<char>(version), '\0'};
  for (std::size_t length = text.size(); bytes.size() < text_offset(version); length >>= 8U) {
    bytes += static_cast<char>(length & 0xffU);
  }
  return bytes + text;
}

}  // namespace coterie::detail
