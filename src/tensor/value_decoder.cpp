#include <coterie/tensor/value_codec.hpp>

#include <bit>
#include <cstring>

#include <fmt/format.h>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "tensor/msgpack.hpp"

namespace coterie::detail {
namespace {

using ItemKind = Decoder::Item::Kind;

constexpr std::size_t most_items = std::size_t{1} << 26U;
/// A decoded value may take this much memory, and this many times its encoded size on top.
constexpr std::size_t least_budget = std::size_t{64} << 20U;
constexpr std::size_t most_inflation = 64;

const char* characters(std::span<const std::byte> bytes) { return reinterpret_cast<const char*>(bytes.data()); }

/// Lists the items of one MessagePack object, in order. It allocates only for items that have arrived, so a false size
/// costs nothing.
class ItemLister : public msgpack::null_visitor {
 public:
  ItemLister(const char* start, SmallVector<Decoder::Item, 16>& items) : start_(start), items_(items) {}

  bool visit_nil() { return add(ItemKind::none, 0, 0); }
  bool visit_boolean(bool value) { return add(ItemKind::boolean, 0, value ? 1 : 0); }
  bool visit_positive_integer(std::uint64_t value) { return add(ItemKind::natural, 0, value); }
  bool visit_negative_integer(std::int64_t value) {
    return add(value < 0 ? ItemKind::negative : ItemKind::natural, 0, static_cast<std::uint64_t>(value));
  }
  bool visit_float32(float value) { return visit_float64(value); }
  bool visit_float64(double value) { return add(ItemKind::real, 0, std::bit_cast<std::uint64_t>(value)); }
  bool visit_str(const char* text, std::uint32_t size) { return add(ItemKind::text, size, offset_of(text, size)); }
  bool visit_bin(const char* bytes, std::uint32_t size) { return add(ItemKind::bytes, size, offset_of(bytes, size)); }
  bool visit_ext(const char* bytes, std::uint32_t size) {
    std::uint32_t index = 0;
    if (size != 1 + sizeof index) refuse("the value holds a MessagePack extension that is not Coterie's");
    std::memcpy(&index, bytes + 1, sizeof index);
    return add(ItemKind::reference, index, static_cast<std::uint8_t>(bytes[0]));
  }
  bool start_array(std::uint32_t size) { return enter(ItemKind::list, size); }
  bool start_map(std::uint32_t size) { return enter(ItemKind::map, size); }
  bool end_array() { return leave(); }
  bool end_map() { return leave(); }

 private:
  std::uint64_t offset_of(const char* bytes, std::uint32_t size) const { return size != 0 ? bytes - start_ : 0; }
  bool add(ItemKind kind, std::uint32_t size, std::uint64_t bits) {
    if (items_.size() == most_items) refuse("the value has more than {} items: use tensors", most_items);
    items_.push_back({kind, size, bits});
    return true;
  }
  bool enter(ItemKind kind, std::uint32_t size) {
    if (++depth_ > deepest_value) refuse("the value is nested more than {} deep", deepest_value);
    return add(kind, size, 0);
  }
  bool leave() {
    --depth_;
    return true;
  }

  const char* start_;
  SmallVector<Decoder::Item, 16>& items_;
  std::size_t depth_ = 0;
};

/// Accepts a string at the top, and stops at any list or map.
struct SignatureReader : msgpack::null_visitor {
  bool visit_str(const char* text, std::uint32_t size) {
    signature = size != 0 ? std::string_view(text, size) : std::string_view();
    return true;
  }
  static bool start_array(std::uint32_t /*size*/) { return false; }
  static bool start_map(std::uint32_t /*size*/) { return false; }

  std::optional<std::string_view> signature;
};

}  // namespace

Envelope::Envelope(const Tensor& encoded) {
  constexpr std::byte empty_string{0xa0};  // as calls have it, whose signatures are checked before they are sent
  if (encoded && encoded.dtype() == DType::u8 && encoded.size() > 1) {
    const std::span<const std::byte> bytes = encoded.bytes();
    std::size_t offset = bytes[0] == empty_string ? 1 : 0;
    SignatureReader reader;
    if (offset == 1 || (msgpack::parse(characters(bytes), bytes.size(), offset, reader) && reader.signature)) {
      signature = reader.signature.value_or("");
      value = bytes.subspan(offset);
      return;
    }
  }
  if (!encoded) refuse("the tensor holds nothing, and so no encoded value");
  refuse("a plain tensor, {}{}, is no encoded value", to_string(encoded.dtype()), to_string(encoded.shape()));
}

void Envelope::expect(std::string_view wanted) const {
  if (signature.empty() || wanted.empty() || signature == wanted) return;
  refuse("the value is a {}, and not a {}", printable(signature, 1000), wanted);
}

Decoder::Decoder(const Tensor& encoded, std::string_view signature, std::span<const Tensor> operands)
    : operands_(operands), budget_(least_budget + (most_inflation * carried_bytes(encoded))) {
  const Envelope envelope(encoded);
  envelope.expect(signature);
  bytes_ = envelope.value;
  if (const Bundle* bundle = bundle_of(encoded)) parts_ = bundle->parts;
  ItemLister lister(characters(bytes_), items_);
  std::size_t offset = 0;
  if (!msgpack::parse(characters(bytes_), bytes_.size(), offset, lister) || offset != bytes_.size())
    detail::refuse("the value is no whole MessagePack object: it goes wrong at byte {} of {}", offset, bytes_.size());
}

const Decoder::Item& Decoder::peek() const {
  if (next_ == items_.size()) detail::refuse("the value ends too early");
  return items_[next_];
}

const Decoder::Item& Decoder::get(ItemKind kind, const char* wanted) {
  if (peek().kind != kind) refuse(wanted);
  return items_[next_++];
}

void Decoder::refuse(const std::string& wanted) {
  detail::refuse("the value has {} where {} is needed", describe(60), wanted);
}

void Decoder::spend(std::size_t count, std::size_t each) {
  if (each != 0 && count > budget_ / each) {
    detail::refuse<Code::resource_exhausted>("the value would take more than {} times its encoded size in memory",
                                             most_inflation);
  }
  budget_ -= count * each;
}

bool Decoder::take_none() {
  if (peek().kind != ItemKind::none) return false;
  ++next_;
  return true;
}

void Decoder::get_none() { get(ItemKind::none, "none"); }
bool Decoder::get_bool() { return get(ItemKind::boolean, "a bool").bits != 0; }

std::int64_t Decoder::get_signed(std::int64_t min, std::int64_t max) {
  const Item& item = peek();
  const auto value = static_cast<std::int64_t>(item.bits);
  const bool fits = item.kind == ItemKind::natural ? std::cmp_less_equal(item.bits, max)
                                                   : item.kind == ItemKind::negative && value >= min;
  if (!fits) refuse(fmt::format("an integer from {} to {}", min, max));
  ++next_;
  return value;
}

std::uint64_t Decoder::get_unsigned(std::uint64_t max) {
  if (peek().kind != ItemKind::natural || peek().bits > max) refuse(fmt::format("an integer from 0 to {}", max));
  return items_[next_++].bits;
}

double Decoder::get_real() {
  if (peek().kind == ItemKind::natural) return static_cast<double>(items_[next_++].bits);
  if (peek().kind == ItemKind::negative) return static_cast<double>(static_cast<std::int64_t>(items_[next_++].bits));
  return std::bit_cast<double>(get(ItemKind::real, "a number").bits);
}

std::string_view Decoder::get_text() {
  const Item& item = get(ItemKind::text, "a string");
  return {characters(bytes_) + item.bits, item.size};
}

std::span<const std::byte> Decoder::get_bytes() {
  const Item& item = get(ItemKind::bytes, "bytes");
  return bytes_.subspan(item.bits, item.size);
}

const Tensor& Decoder::referent(const Item& item) const {
  const auto kind = static_cast<Reference>(item.bits);
  if (kind < Reference::tensor || kind > Reference::numbers)
    detail::refuse("the value holds MessagePack extension {}, which is not Coterie's", item.bits);
  const std::span<const Tensor> tensors = kind == Reference::operand ? operands_ : parts_;
  if (item.size < tensors.size()) return tensors[item.size];
  detail::refuse("the value refers to tensor {}, but came with {}: a copy of its bytes alone is not enough", item.size,
                 tensors.size());
}

Tensor Decoder::get_tensor() { return referent(get(ItemKind::reference, "a tensor")); }

std::optional<std::span<const std::byte>> Decoder::take_numbers(DType dtype, std::size_t element_bytes) {
  if (peek().kind != ItemKind::reference) return std::nullopt;
  const Tensor& numbers = referent(peek());
  if (numbers.dtype() != dtype || numbers.shape().rank() != 1) refuse(fmt::format("a list of {}", to_string(dtype)));
  spend(numbers.size(), element_bytes);
  ++next_;
  return numbers.bytes();
}

std::size_t Decoder::get_list(std::size_t element_bytes) {
  const std::size_t size = get(ItemKind::list, "a list").size;
  spend(size, element_bytes);
  return size;
}

std::size_t Decoder::get_map(std::size_t element_bytes) {
  const std::size_t size = get(ItemKind::map, "a map").size;
  spend(size, element_bytes);
  return size;
}

void Decoder::get_tuple(std::size_t size) { expect_size(get_list(0), size); }

void Decoder::expect_size(std::size_t found, std::size_t wanted) {
  if (found != wanted) detail::refuse("the value has a list of {} where one of {} is needed", found, wanted);
}

std::string Decoder::describe(std::size_t most) {
  std::string text;
  describe_next(text, most);
  return text;
}

void Decoder::describe_next(std::string& text, std::size_t most) {
  const Item item = peek();
  ++next_;
  const auto out = std::back_inserter(text);
  if (item.kind == ItemKind::none) text += "none";
  if (item.kind == ItemKind::boolean) text += item.bits != 0 ? "true" : "false";
  if (item.kind == ItemKind::negative) fmt::format_to(out, "{}", static_cast<std::int64_t>(item.bits));
  if (item.kind == ItemKind::natural) fmt::format_to(out, "{}", item.bits);
  if (item.kind == ItemKind::real) fmt::format_to(out, "{:#}", std::bit_cast<double>(item.bits));
  if (item.kind == ItemKind::bytes) fmt::format_to(out, "{} bytes", item.size);
  if (item.kind == ItemKind::text)
    fmt::format_to(out, "'{}'", printable({characters(bytes_) + item.bits, item.size}, most / 2));
  if (item.kind == ItemKind::reference && static_cast<Reference>(item.bits) == Reference::operand) {
    text += "a handle";
  } else if (item.kind == ItemKind::reference) {
    fmt::format_to(out, "{}{}", to_string(referent(item).dtype()), to_string(referent(item).shape()));
  }
  if (item.kind != ItemKind::list && item.kind != ItemKind::map) return;

  const bool is_map = item.kind == ItemKind::map;
  text += is_map ? '{' : '[';
  for (std::size_t i = 0; i < std::size_t{item.size} * (is_map ? 2 : 1); ++i) {
    if (i != 0) text += is_map && i % 2 == 1 ? ": " : ", ";
    if (text.size() >= most) {
      text += "...";
      break;
    }
    describe_next(text, most);
  }
  text += is_map ? '}' : ']';
}

}  // namespace coterie::detail
