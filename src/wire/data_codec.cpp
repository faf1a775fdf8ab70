// How each type of field is packed. data_fields.hpp lists the fields of each message.

#include "wire/data_codec.hpp"

#include <array>
#include <bit>
#include <concepts>
#include <cstring>
#include <limits>

#include "wire/data_fields.hpp"

namespace coterie::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "fixed-width fields and tensors are sent as they lie");
static_assert(count_enumerators<DType>() == dtype_count, "this compiler prints enumerators in an unknown way");

/// A header's first byte is the message's index in `DataMessage`, plus this bit for `io.unless_empty`.
constexpr std::uint8_t flag_bit = 0x80;

/// The first byte of an `Outcome`.
enum class OutcomeKind : std::uint8_t { nothing, in_frame, in_chunks, on_loan, failure, bundle };

template <class T>
concept FixedWidth = std::is_enum_v<T> || std::floating_point<T>;
template <class T>
concept Sequence = requires(T list) { list.push_back(*list.data()); };

/// Writes fields without checking for room. A `Packer<true>` writes nothing, and computes an upper bound of the room
/// that they need; for a message without lists the compiler reduces that to a few additions.
template <bool Measuring>
class Packer {
 public:
  Packer(std::byte* start, std::uint32_t tag, const SharedRef* loan) noexcept : start_(start), tag_(tag), loan_(loan) {}

  std::size_t size() const noexcept { return size_; }

  [[gnu::always_inline]] void operator()(const auto&... values) { (put(values), ...); }
  [[gnu::always_inline]] void fixed(const auto&... values) {
    if constexpr (Measuring) {
      size_ += (sizeof values + ...);
    } else {
      std::byte* next = start_ + std::exchange(size_, size_ + (sizeof values + ...));
      ((std::memcpy(next, &values, sizeof values), next += sizeof values), ...);
    }
  }
  void short_text(std::string_view text) { put_text(text.substr(0, longest_text)); }
  [[gnu::always_inline]] void bytes(std::span<const std::byte> first, std::span<const std::byte> second) {
    put_number(first.size() + second.size());
    if constexpr (!Measuring) {
      copy_bytes(start_ + size_, first.data(), first.size());
      copy_bytes(start_ + size_ + first.size(), second.data(), second.size());
    }
    size_ += first.size() + second.size();
  }
  [[gnu::always_inline]] void unless_empty(const auto&... values) {
    if ((is_empty(values) && ...)) return;
    if constexpr (!Measuring) *start_ |= std::byte{flag_bit};
    (*this)(values...);
  }

 private:
  static bool is_empty(const Sequence auto& list) { return list.empty(); }
  static bool is_empty(std::integral auto number) { return !number; }

  template <class T>
  [[gnu::always_inline]] void put(const T& value) {
    if constexpr (FixedWidth<T> || Is<T, bool> || Is<T, std::uint8_t>) {
      fixed(value);
    } else if constexpr (std::integral<T>) {
      put_number(static_cast<std::make_unsigned_t<T>>(value));
    } else if constexpr (Is<T, std::string>) {
      put_text(value);
    } else if constexpr (Sequence<T>) {
      put_list(value);
    } else if constexpr (is_instance<T, std::shared_ptr>) {
      put(*value);
    } else {
      put_struct(value);
    }
  }

  [[gnu::always_inline]] void put_number(std::uint64_t value) {
    if constexpr (Measuring) {
      size_ += 10;
    } else {
      std::byte* next = start_ + size_;
      for (; value >= 0x80; value >>= 7U) *next++ = static_cast<std::byte>(value | 0x80U);
      *next++ = static_cast<std::byte>(value);
      size_ = static_cast<std::size_t>(next - start_);
    }
  }
  void put_text(std::string_view text) {
    put_number(text.size());
    if constexpr (!Measuring) copy_bytes(start_ + size_, reinterpret_cast<const std::byte*>(text.data()), text.size());
    size_ += text.size();
  }
  void put_list(const auto& list) {
    put_number(list.size());
    for (const auto& element : list) {
      if constexpr (std::is_arithmetic_v<std::remove_cvref_t<decltype(element)>>) {
        fixed(element);
      } else {
        put(element);
      }
    }
  }

  void put_struct(const auto& value) { fields(*this, value); }
  void put_struct(const Shape& shape) {
    put_number(shape.rank());
    for (const std::int64_t extent : shape) put(extent);
  }
  void put_struct(const AttributeValue& value) {
    put_number(value.index());
    std::visit([this](const auto& held) { this->put(held); }, value);
  }
  void put_struct(const Failure& failure) {
    (*this)(failure.error.code(), failure.origin, ErrorAccess::site(failure.error));
    short_text(failure.error.message());
    short_text(failure.error.task());
    short_text(failure.error.op());
  }
  void put_struct(const Outcome& outcome) {
    if (outcome.failure) [[unlikely]]
      return (*this)(OutcomeKind::failure, outcome.failure);
    if (!outcome.tensor) return put(OutcomeKind::nothing);
    if (const Bundle* bundle = bundle_of(outcome.tensor)) [[unlikely]]
      return (*this)(OutcomeKind::bundle, bundle->parts.size() + 1);
    const OutcomeKind large = loan_ != nullptr ? OutcomeKind::on_loan : OutcomeKind::in_chunks;
    (*this)(tag_ == 0 ? OutcomeKind::in_frame : large, outcome.tensor.dtype(), outcome.tensor.shape());
    if (tag_ != 0) put(tag_);
    if (loan_ != nullptr) put(*loan_);
  }

  std::byte* const start_;
  std::size_t size_ = 0;
  const std::uint32_t tag_;
  const SharedRef* const loan_;
};

[[noreturn]] void refuse_header(const char* what) {
  throw Error(Code::data_loss, std::string("a malformed message: ") + what);
}

[[noreturn]] void refuse_enumerator(unsigned number, const char* type) {
  refuse_header((std::to_string(number) + " is no " + type).c_str());
}

/// Reads fields into a default-constructed message, and checks each against the end of the frame and its type's range.
class Unpacker {
 public:
  Unpacker(std::span<const std::byte> bytes, bool flag, std::optional<Payload>* payload) noexcept
      : next_(bytes.data()), end_(bytes.data() + bytes.size()), flag_(flag), payload_(payload) {}

  std::span<const std::byte> rest() const noexcept { return {next_, end_}; }

  [[gnu::always_inline]] void operator()(auto&... values) { (get(values), ...); }
  template <class... T>
  [[gnu::always_inline]] void fixed(T&... values) {
    static_assert(!(Is<T, bool> || ...), "not every byte is a valid bool");
    const std::byte* next = take((sizeof(T) + ...));
    ((std::memcpy(&values, next, sizeof(T)), next += sizeof(T), check_range(values)), ...);
  }
  void short_text(std::string& text) { text = get_text().substr(0, longest_text); }
  [[gnu::always_inline]] void bytes(std::span<const std::byte>& first, std::span<const std::byte>& /*second*/) {
    const std::size_t length = get_count(1);
    first = {take(length), length};
  }
  [[gnu::always_inline]] void unless_empty(auto&... values) {
    if (flag_) (*this)(values...);
  }

 private:
  [[gnu::always_inline]] const std::byte* take(std::size_t bytes) {
    if (bytes > rest().size()) refuse_header("it is too short");
    return std::exchange(next_, next_ + bytes);
  }
  [[gnu::always_inline]] std::uint8_t get_byte() { return static_cast<std::uint8_t>(*take(1)); }

  template <class T>
  [[gnu::always_inline]] static void check_range([[maybe_unused]] T value) {
    if constexpr (std::is_enum_v<T>) {
      constexpr unsigned count = count_enumerators<T>();
      const auto number = static_cast<unsigned>(value);
      if (number >= count) refuse_enumerator(number, Is<T, DType> ? "dtype" : "known kind or stage");
    }
  }

  template <class T>
  [[gnu::always_inline]] void get(T& value) {
    if constexpr (FixedWidth<T>) {
      fixed(value);
    } else if constexpr (Is<T, bool> || Is<T, std::uint8_t>) {
      value = static_cast<T>(get_byte());
    } else if constexpr (std::integral<T>) {
      value = static_cast<T>(get_number(std::numeric_limits<std::make_unsigned_t<T>>::max()));
    } else if constexpr (Is<T, std::string>) {
      if (const std::string_view text = get_text(); !text.empty()) value.append(text);
    } else if constexpr (Sequence<T>) {
      get_list(value);
    } else {
      get_struct(value);
    }
  }

  [[gnu::always_inline]] std::uint64_t get_number(std::uint64_t most = ~std::uint64_t{0}) {
    const std::uint8_t first = get_byte();
    return first < 0x80 ? first : get_long_number(first, most);
  }
  std::uint64_t get_long_number(std::uint64_t first, std::uint64_t most) {
    std::uint64_t value = first & 0x7fU;
    for (unsigned shift = 7; shift < 64; shift += 7) {
      const std::uint64_t byte = get_byte();
      value |= (byte & 0x7fU) << shift;
      if (byte < 0x80 && value <= most) return value;
      if (byte < 0x80) break;
    }
    refuse_header("a number is too large");
  }
  /// A count of elements that take at least `size` bytes each, and so must fit the rest of the frame.
  [[gnu::always_inline]] std::size_t get_count(std::size_t size) {
    const std::uint64_t count = get_number();
    if (count > rest().size() / size) refuse_header("a list is longer than its frame");
    return count;
  }
  [[gnu::always_inline]] std::string_view get_text() {
    const std::size_t length = get_count(1);
    return {reinterpret_cast<const char*>(take(length)), length};
  }
  void get_list(auto& list) {
    using Element = std::remove_cvref_t<decltype(*list.data())>;
    const std::size_t count = get_count(std::is_arithmetic_v<Element> ? sizeof(Element) : 1);
    if (count == 0) return;
    // A false count reserves at most twice the frame's size.
    if constexpr (requires { list.reserve(count); }) list.reserve(std::min(count, 2 * rest().size() / sizeof(Element)));
    for (std::size_t i = 0; i < count; ++i) {
      if constexpr (std::is_arithmetic_v<Element>) {
        Element number{};
        fixed(number);
        list.push_back(number);
      } else {
        get(list.emplace_back());
      }
    }
  }

  void get_struct(auto& value) {
    fields(*this, value);
    if constexpr (requires { defect_of(value); }) {
      if (const char* defect = defect_of(value)) refuse_header(defect);
    }
  }
  void get_struct(std::shared_ptr<const Part>& pointer) {
    auto part = std::make_shared<Part>();
    get(*part);
    pointer = std::move(part);
  }
  void get_struct(Shape& shape) {
    try {
      for (std::size_t axes = get_count(1); axes > 0; --axes) shape.push_back(static_cast<std::int64_t>(get_number()));
    } catch (const Error& error) {
      if (error.code() == Code::data_loss) throw;
      refuse_header(error.what());
    }
  }
  void get_struct(AttributeValue& value) { get_alternative<0>(value, get_number()); }
  template <std::size_t I>
  void get_alternative([[maybe_unused]] AttributeValue& value, [[maybe_unused]] std::uint64_t index) {
    if constexpr (I == std::variant_size_v<AttributeValue>) {
      refuse_header("an attribute of an unknown kind");
    } else if (index != I) {
      get_alternative<I + 1>(value, index);
    } else if constexpr (Is<std::variant_alternative_t<I, AttributeValue>, DType>) {
      value = DType{get_byte()};  // a user can pass a bad one, so the kernel checks it and only the op fails
    } else {
      get(value.emplace<I>());
    }
  }
  void get_struct(FailurePtr& failure) {
    const Code code = std::min(Code{get_byte()}, Code::unknown);
    const std::uint64_t origin = get_number();
    const auto site = static_cast<std::uint32_t>(get_number());
    std::array<std::string, 3> texts;
    for (std::string& text : texts) short_text(text);
    const Error error(code, std::move(texts[0]), std::move(texts[1]), std::move(texts[2]));
    failure = make_failure(ErrorAccess::with_site(error, site), origin);
  }
  /// The tensor's description goes to `payload_`, and the caller fills in `outcome.tensor` from the bytes that follow.
  void get_struct(Outcome& outcome) {
    const OutcomeKind kind{get_byte()};
    if (kind == OutcomeKind::nothing) return;
    if (kind == OutcomeKind::failure) return get(outcome.failure);
    if (kind > OutcomeKind::bundle) refuse_header("an outcome of an unknown kind");
    Payload& payload = payload_->emplace();
    if (kind == OutcomeKind::bundle) {
      get(payload.attachments);
      if (payload.attachments == 0) refuse_header("a bundle has no head");
      return;
    }
    (*this)(payload.dtype, payload.shape);
    payload.length = payload.shape.elements() * size_of(payload.dtype);
    if (kind != OutcomeKind::in_frame) get(payload.tag);
    if (kind == OutcomeKind::on_loan) get(payload.loan.emplace());
  }

  const std::byte* next_;
  const std::byte* const end_;
  const bool flag_;
  std::optional<Payload>* const payload_;
};

template <std::size_t Kind>
Unpacked unpack_kind(std::span<const std::byte> frame) {
  Unpacked unpacked{DataMessage(std::in_place_index<Kind>)};
  Unpacker in(frame.subspan(1), (frame[0] & std::byte{flag_bit}) != std::byte{0}, &unpacked.payload);
  in(*std::get_if<Kind>(&unpacked.message));
  unpacked.rest = in.rest();
  return unpacked;
}

template <std::size_t... Kind>
constexpr auto unpackers_of(std::index_sequence<Kind...> /*kinds*/) {
  return std::array{&unpack_kind<Kind>...};
}

[[gnu::always_inline]] inline void pack_fields(ByteQueue& out, std::uint32_t tag, const SharedRef* loan,
                                               const auto&... values) {
  Packer<true> bound(nullptr, tag, loan);
  bound(values...);
  Packer<false> packer(out.extend(bound.size()), tag, loan);
  packer(values...);
  out.drop_back(bound.size() - packer.size());
}

}  // namespace

void pack(ByteQueue& out, const DataMessage& message, std::uint32_t tag, const SharedRef* loan) {
  const auto kind = static_cast<std::uint8_t>(message.index());
  std::visit([&](const auto& held) { pack_fields(out, tag, loan, kind, held); }, message);
}

void pack(ByteQueue& out, const CollectiveSpec& spec) { pack_fields(out, 0, nullptr, spec); }

CollectiveSpec unpack_spec(std::span<const std::byte> bytes) {
  CollectiveSpec spec;
  Unpacker(bytes, false, nullptr)(spec);
  return spec;
}

Unpacked unpack(std::span<const std::byte> frame) {
  static constexpr auto unpackers = unpackers_of(std::make_index_sequence<std::variant_size_v<DataMessage>>());
  if (frame.empty()) refuse_header("it is too short");
  const auto kind = static_cast<std::size_t>(frame[0] & ~std::byte{flag_bit});
  if (kind >= unpackers.size()) refuse_header("an unknown kind");
  return unpackers[kind](frame);
}

}  // namespace coterie::detail
