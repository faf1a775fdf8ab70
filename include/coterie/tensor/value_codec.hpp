#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// The compiled half of typed values: MessagePack, item by item. docs/protocol.md gives the format.

#include <coterie/base/small_vector.hpp>
#include <coterie/tensor/bundle.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace coterie::detail {

/// MessagePack's extension types. Each holds a 32-bit index.
enum class Reference : std::uint8_t {
  tensor = 1,   ///< A part of the value's `Bundle`.
  operand = 2,  ///< One of the handles that a call was given.
  numbers = 3,  ///< A part of the `Bundle` that stands for a list of its elements.
};

inline constexpr std::size_t deepest_value = 64;

/// Writes a signature and then one value. Every method throws `invalid_argument` past a limit of the format.
class Encoder {
 public:
  /// With `lists_in_place`, long lists of numbers do not become tensors.
  explicit Encoder(std::string_view signature, std::shared_ptr<Allocator> allocator = {}, bool lists_in_place = false);
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;
  ~Encoder() = default;

  void put_none();
  void put_bool(bool value);
  void put_signed(std::int64_t value);
  void put_unsigned(std::uint64_t value);
  void put_real(float value);
  void put_real(double value);
  void put_text(std::string_view text);
  void put_bytes(std::span<const std::byte> bytes);
  void put_tensor(const Tensor& tensor, Reference as = Reference::tensor);
  void put_reference(Reference kind, std::size_t index);
  /// Writes a whole list, unless it is better written by its elements.
  bool try_put_numbers(DType dtype, std::span<const std::byte> bytes);
  void begin_list(std::size_t size);
  void begin_map(std::size_t size);
  void end() noexcept { --depth_; }
  /// Appends bytes that are MessagePack already.
  void write(const char* bytes, std::size_t size);

  Tensor finish();

 private:
  std::uint32_t enter(std::size_t size);

  std::shared_ptr<Allocator> allocator_;
  const bool lists_in_place_;
  std::array<std::byte, 2048> small_;
  Buffer large_;
  std::span<std::byte> room_{small_};
  std::size_t size_ = 0;
  std::size_t depth_ = 0;
  std::vector<Tensor> parts_;
};

/// An encoded value in its two halves.
struct Envelope {
  /// Throws `invalid_argument` if `encoded` is no encoded value.
  explicit Envelope(const Tensor& encoded);
  /// Throws `invalid_argument`, showing both, if the signatures differ. An empty one fits any.
  void expect(std::string_view wanted) const;

  std::string_view signature;
  std::span<const std::byte> value;
};

/// Reads one value, which must outlive it. Every method throws `invalid_argument`, saying what was wanted and found.
class Decoder {
 public:
  struct Item {
    enum class Kind : std::uint8_t { none, boolean, negative, natural, real, text, bytes, reference, list, map };

    Kind kind;
    /// The length of text or bytes, the size of a list or a map, or the index of a reference.
    std::uint32_t size;
    /// The bits of a number, the offset of text or bytes, or the `Reference`.
    std::uint64_t bits;
  };

  Decoder(const Tensor& encoded, std::string_view signature, std::span<const Tensor> operands = {});

  /// Takes the next item only if it is none.
  bool take_none();
  void get_none();
  bool get_bool();
  std::int64_t get_signed(std::int64_t min, std::int64_t max);
  std::uint64_t get_unsigned(std::uint64_t max);
  double get_real();
  std::string_view get_text();
  std::span<const std::byte> get_bytes();
  Tensor get_tensor();
  /// Takes the next item only if it is a list of numbers in a tensor, whose bytes it gives.
  std::optional<std::span<const std::byte>> take_numbers(DType dtype, std::size_t element_bytes);
  /// These give the number of elements that follow, each of which is to take `element_bytes` of memory.
  std::size_t get_list(std::size_t element_bytes);
  std::size_t get_map(std::size_t element_bytes);
  /// Takes the start of a list that must have `size` elements.
  void get_tuple(std::size_t size);
  static void expect_size(std::size_t found, std::size_t wanted);

  /// The rest of the value, for people: at most about `most` characters.
  std::string describe(std::size_t most);

 private:
  const Item& get(Item::Kind kind, const char* wanted);
  const Item& peek() const;
  const Tensor& referent(const Item& item) const;
  void spend(std::size_t count, std::size_t each);
  [[noreturn]] void refuse(const std::string& wanted);
  void describe_next(std::string& text, std::size_t most);

  std::span<const std::byte> bytes_;
  std::span<const Tensor> parts_;
  std::span<const Tensor> operands_;
  SmallVector<Item, 16> items_;
  std::size_t next_ = 0;
  std::size_t budget_;
};

}  // namespace coterie::detail
