// A safetensors file is the length of its header in eight bytes, that header in JSON, and then the tensors' bytes with
// nothing between them. All of it is little-endian.

#include <sys/stat.h>

#include <array>
#include <istream>
#include <map>
#include <numeric>
#include <set>
#include <streambuf>
#include <tuple>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "tensor/formats.hpp"

namespace coterie::detail {
namespace {

using Json = nlohmann::json;

constexpr std::size_t length_bytes = 8;
/// The format's own limit on the header's length.
constexpr std::size_t longest_json = 100'000'000;
constexpr std::string_view metadata_key = "__metadata__";
/// The format's names for the dtypes, in the order of `DType`.
constexpr std::array<std::string_view, dtype_count> dtype_names{"BOOL", "I8",  "I16", "I32",  "I64", "U8", "U16",
                                                                "U32",  "U64", "F16", "BF16", "F32", "F64"};

[[noreturn]] void bad_header(std::string_view why) {
  refuse<Code::data_loss>("the safetensors header is malformed: {}", why);
}

[[noreturn]] void cut_short(std::string_view part, std::uint64_t needed, std::uint64_t found) {
  refuse<Code::data_loss>("the file is truncated: {} needs {} bytes, but it has {}", part, needed, found);
}

void read_exactly(int descriptor, std::span<std::byte> into, std::string_view part) {
  const std::size_t found = read_fully(descriptor, into);
  if (found < into.size()) cut_short(part, into.size(), found);
}

struct Entry {
  std::string dtype_name;
  Shape shape;
  std::vector<std::uint64_t> offsets;

  std::optional<DType> dtype() const {
    const auto which = std::ranges::find(dtype_names, dtype_name) - dtype_names.begin();
    if (std::cmp_equal(which, dtype_count)) return {};
    return static_cast<DType>(which);
  }
};

using Entries = std::map<std::string, Entry>;

/// Streams the next `length` bytes of a file, a piece at a time, so that a false length costs no memory.
class BoundedFileBuffer final : public std::streambuf {
 public:
  BoundedFileBuffer(int descriptor, std::size_t length) : descriptor_(descriptor), left_(length) {}

 private:
  int_type underflow() override {
    const std::span<char> piece = std::span(piece_).first(std::min(left_, piece_.size()));
    if (piece.empty()) return traits_type::eof();
    read_exactly(descriptor_, std::as_writable_bytes(piece), "its header");
    left_ -= piece.size();
    setg(piece.data(), piece.data(), piece.data() + piece.size());
    return traits_type::to_int_type(piece.front());
  }

  int descriptor_;
  std::size_t left_;
  std::array<char, 16384> piece_{};
};

/// Reads `{"NAME": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}, ...}`. The reader builds no JSON tree,
/// which would take many times the memory of the text and hide a repeated name. Metadata and unknown fields are passed
/// over.
class EntryReader final : public Json::json_sax_t {
 public:
  Entries take() { return std::move(entries_); }

  bool start_object(std::size_t /*size*/) override { return enter(depth_ < in_entry); }
  bool start_array(std::size_t /*size*/) override { return enter(depth_ == in_entry && field_ != "dtype"); }
  bool end_array() override { return leave(); }
  bool end_object() override {
    if (depth_ == in_entry && entry_ != nullptr && (seen_.size() != 3 || entry_->offsets.size() != 2)) {
      bad_header(fmt::format("tensor {} needs a dtype, a shape and two data_offsets", quote(name_)));
    }
    return leave();
  }

  bool key(std::string& key) override {
    if (depth_ == in_root) begin_entry(key);
    if (depth_ == in_entry && entry_ != nullptr) begin_field(key);
    return true;
  }
  bool string(std::string& text) override {
    if (ignoring()) return true;
    if (depth_ != in_entry || field_ != "dtype") misplaced();
    entry_->dtype_name = std::move(text);
    return true;
  }
  bool number_unsigned(Json::number_unsigned_t number) override {
    if (ignoring()) return true;
    if (depth_ != in_list || entry_->offsets.size() > 2) misplaced();
    if (field_ == "shape") {
      add_extent(number);
    } else {
      entry_->offsets.push_back(number);
    }
    return true;
  }

  bool null() override { return other(); }
  bool boolean(bool /*value*/) override { return other(); }
  bool number_integer(Json::number_integer_t /*value*/) override { return other(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return other(); }
  bool binary(Json::binary_t& /*value*/) override { return other(); }
  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    bad_header(fmt::format("it stops being JSON at its byte {}", position));
  }

 private:
  static constexpr int in_root = 1, in_entry = 2, in_list = 3, deepest = 64;

  void begin_entry(const std::string& name) {
    name_ = name;
    entry_ = nullptr;
    field_.clear();
    seen_.clear();
    if (name == metadata_key) return;
    const auto [place, fresh] = entries_.try_emplace(name);
    if (!fresh) bad_header(fmt::format("tensor {} is given twice", quote(name)));
    entry_ = &place->second;
  }

  void begin_field(const std::string& field) {
    field_ = field == "dtype" || field == "shape" || field == "data_offsets" ? field : "";
    if (field_.empty() || seen_.insert(field_).second) return;
    bad_header(fmt::format("tensor {} gives its {} twice", quote(name_), field_));
  }

  void add_extent(std::uint64_t extent) {
    try {
      entry_->shape.push_back(static_cast<std::int64_t>(extent));
    } catch (const Error& error) {
      throw Error(entry_->shape.rank() == Shape::max_rank ? Code::unimplemented : Code::data_loss,
                  fmt::format("tensor {}: {}", quote(name_), error.message()));
    }
  }

  bool ignoring() const { return (depth_ >= in_root && entry_ == nullptr) || (depth_ >= in_entry && field_.empty()); }
  bool other() const {
    if (!ignoring()) misplaced();
    return true;
  }
  bool enter(bool expected) {
    if (!expected && !ignoring()) misplaced();
    if (++depth_ > deepest) bad_header(fmt::format("it is nested more than {} levels deep", deepest));
    return true;
  }
  bool leave() {
    --depth_;
    return true;
  }

  [[noreturn]] void misplaced() const {
    if (depth_ < in_root) bad_header("it is no JSON object");
    bad_header(fmt::format("tensor {} has a bad {}", quote(name_), depth_ == in_root ? "description" : field_));
  }

  Entries entries_;
  int depth_ = 0;
  std::string name_;
  Entry* entry_ = nullptr;  // null inside the metadata
  std::string field_;       // empty inside an unknown field
  std::set<std::string> seen_;
};

/// The tensors must fill the data exactly, with no gap and no overlap.
void check_layout(const Entries& entries, std::uint64_t data_size) {
  std::vector<std::tuple<std::uint64_t, std::uint64_t, std::string_view>> spans;
  spans.reserve(entries.size());
  for (const auto& [name, entry] : entries) {
    const std::uint64_t begin = entry.offsets[0];
    const std::uint64_t end = entry.offsets[1];
    const std::optional<DType> dtype = entry.dtype();
    if (end < begin || (dtype && end - begin != entry.shape.elements() * size_of(*dtype))) {
      bad_header(fmt::format("tensor {} has shape {} of {}, which does not fit its data_offsets [{},{}]", quote(name),
                             to_string(entry.shape), printable(entry.dtype_name), begin, end));
    }
    spans.emplace_back(begin, end, name);
  }
  std::ranges::sort(spans);
  std::uint64_t filled = 0;
  for (const auto& [begin, end, name] : spans) {
    if (begin != filled) bad_header(fmt::format("tensor {} begins at byte {}, not {}", quote(name), begin, filled));
    filled = end;
  }
  if (filled > data_size) cut_short("its data", filled, data_size);
  if (filled == data_size) return;
  refuse<Code::data_loss>("the file has {} bytes of data, but its tensors need only {}", data_size, filled);
}

const Entries::value_type& entry_named(const Entries& entries, const std::optional<std::string>& name) {
  if (!name && entries.size() == 1) return *entries.begin();
  if (const auto found = name ? entries.find(*name) : entries.end(); found != entries.end()) return *found;
  std::vector<std::string> names;
  for (const auto& [held, entry] : entries) names.push_back(held);
  refuse_name(name, names, "file");
}

std::string json_name(const std::string& name) {
  if (name.empty() || name == metadata_key) refuse("a tensor cannot be named {}", quote(name));
  try {
    return Json(name).dump();
  } catch (const Json::exception&) {
    refuse("the name {} is not UTF-8", quote(name));
  }
}

/// The entries, and the offset at which their data begins.
std::pair<Entries, std::uint64_t> read_entries(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) throw file_error("read the file");
  std::array<std::byte, length_bytes> prefix{};
  read_exactly(descriptor, prefix, "its header");
  refuse_lfs_pointer({reinterpret_cast<const char*>(prefix.data()), prefix.size()});
  std::uint64_t length = 0;
  for (std::size_t i = length_bytes; i-- > 0;) length = length << 8U | std::to_integer<std::uint64_t>(prefix[i]);
  if (length > longest_json) bad_header(fmt::format("it claims to be {} bytes long", length));
  const std::uint64_t data_begin = length_bytes + length;
  const auto file_size = static_cast<std::uint64_t>(status.st_size);
  if (data_begin > file_size) cut_short("its header", data_begin, file_size);

  BoundedFileBuffer text(descriptor, length);
  std::istream stream(&text);
  EntryReader reader;
  Json::sax_parse(stream, &reader);
  Entries entries = reader.take();
  check_layout(entries, file_size - data_begin);

  return {std::move(entries), data_begin};
}

}  // namespace

void refuse_name(const std::optional<std::string>& name, std::span<const std::string> names, std::string_view holder) {
  constexpr std::size_t most_shown = 8;
  std::vector<std::string> shown;
  for (const std::string& held : names.first(std::min(names.size(), most_shown))) shown.push_back(quote(held));
  std::string held = names.empty() ? "none" : fmt::format("{}", fmt::join(shown, ", "));
  if (names.size() > most_shown) held += fmt::format(" and {} more", names.size() - most_shown);
  if (name) refuse<Code::not_found>("there is no tensor {}; the {} holds {}", quote(*name), holder, held);
  refuse("attribute 'name' must say which tensor to load; the {} holds {}", holder, held);
}

std::vector<StoredTensor> list_safetensors(int descriptor) {
  const Entries entries = read_entries(descriptor).first;
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : entries) {
    const std::optional<DType> dtype = entry.dtype();
    tensors.push_back({name, dtype, dtype ? std::string(to_string(*dtype)) : entry.dtype_name, entry.shape});
  }
  return tensors;
}

Tensor read_safetensors(int descriptor, const std::optional<std::string>& name, const Allocate& allocate,
                        const ChooseBox& choose) {
  const auto [entries, data_begin] = read_entries(descriptor);
  const auto& [chosen, entry] = entry_named(entries, name);
  const std::optional<DType> dtype = entry.dtype();
  if (!dtype) {
    throw Error(Code::unimplemented, fmt::format("tensor {} has dtype {}, but a tensor holds only {}", quote(chosen),
                                                 quote(entry.dtype_name), fmt::join(dtype_names, ", ")));
  }
  Tensor tensor =
      read_box(descriptor, data_begin + entry.offsets[0], *dtype, entry.shape, choose(entry.shape), allocate);
  if (std::endian::native != std::endian::little) swap_bytes(tensor);
  if (*dtype == DType::boolean) normalise_booleans(tensor.mutable_bytes());
  return tensor;
}

FileImage safetensors_image(std::span<const std::string> names, std::span<const Tensor> tensors) {
  if (names.size() != tensors.size()) {
    refuse("attribute 'names' must give each input a name, with commas between: it has {} for {}", names.size(),
           tensors.size());
  }
  // The widest elements come first, so that each tensor is aligned for readers that map the file.
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::ranges::sort(order, {},
                    [&](std::size_t i) { return std::pair(-static_cast<int>(size_of(tensors[i].dtype())), i); });

  FileImage image;
  std::set<std::string_view> taken;
  std::vector<std::string> entries;
  std::size_t offset = 0;
  for (const std::size_t i : order) {
    if (!taken.insert(names[i]).second) refuse("the name {} is given twice", quote(names[i]));
    Tensor& tensor = image.tensors.emplace_back(tensors[i]);
    if (std::endian::native != std::endian::little) swap_bytes(tensor);
    entries.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", json_name(names[i]),
                                  dtype_names[static_cast<std::size_t>(tensor.dtype())], to_string(tensor.shape()),
                                  offset, offset + tensor.size_bytes()));
    offset += tensor.size_bytes();
  }
  std::string json = fmt::format("{{{}}}", fmt::join(entries, ","));
  while (json.size() % length_bytes != 0) json += ' ';
  for (std::size_t i = 0; i < length_bytes; ++i) {
    image.header += static_cast<char>((std::uint64_t{json.size()} >> (8 * i)) & 0xffU);
  }
  image.header += json;
  return image;
}

}  // namespace coterie::detail
