#include <coterie/tensor/value_codec.hpp>

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include <fmt/format.h>

#include "tensor/msgpack.hpp"

namespace coterie::detail {
namespace {

using Packer = msgpack::packer<Encoder>;

std::uint32_t checked_length(std::size_t length) {
  if (length <= std::numeric_limits<std::uint32_t>::max()) return static_cast<std::uint32_t>(length);
  throw Error(Code::invalid_argument, fmt::format("a string or a list of {} is too long: use a tensor", length));
}

/// msgpack-cxx 4.1 writes a whole number as an integer, which loses the sign of -0.0 and gives Python an `int`.
template <class Real>
void write_real(Encoder& encoder, std::uint8_t marker, Real value) {
  std::array<char, 1 + sizeof value> bytes{static_cast<char>(marker)};
  std::ranges::reverse_copy(std::bit_cast<std::array<char, sizeof value>>(value), bytes.begin() + 1);
  encoder.write(bytes.data(), bytes.size());
}

}  // namespace

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): `small_` is written before it is read.
Encoder::Encoder(std::string_view signature, std::shared_ptr<Allocator> allocator, bool lists_in_place)
    : allocator_(std::move(allocator)), lists_in_place_(lists_in_place) {
  put_text(signature);
}

void Encoder::write(const char* bytes, std::size_t size) {
  if (size == 0) return;
  if (size > room_.size() - size_) {
    // The slack spares a second copy of one long string when a few short items follow it.
    Buffer larger(std::max(2 * room_.size(), size_ + size + small_.size()), allocator_);
    std::memcpy(larger.data(), room_.data(), size_);
    large_ = std::move(larger);
    room_ = {large_.data(), large_.size()};
  }
  std::memcpy(room_.data() + std::exchange(size_, size_ + size), bytes, size);
}

void Encoder::put_none() { Packer(*this).pack_nil(); }
void Encoder::put_bool(bool value) { value ? Packer(*this).pack_true() : Packer(*this).pack_false(); }
void Encoder::put_signed(std::int64_t value) { Packer(*this).pack_int64(value); }
void Encoder::put_unsigned(std::uint64_t value) { Packer(*this).pack_uint64(value); }
void Encoder::put_real(float value) { write_real(*this, 0xca, value); }
void Encoder::put_real(double value) { write_real(*this, 0xcb, value); }

void Encoder::put_text(std::string_view text) {
  Packer(*this).pack_str(checked_length(text.size()));
  write(text.data(), text.size());
}

void Encoder::put_bytes(std::span<const std::byte> bytes) {
  Packer(*this).pack_bin(checked_length(bytes.size()));
  write(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

void Encoder::put_reference(Reference kind, std::size_t index) {
  const auto bytes = std::bit_cast<std::array<char, 4>>(checked_length(index));
  Packer(*this).pack_ext(bytes.size(), static_cast<std::int8_t>(kind));
  write(bytes.data(), bytes.size());
}

void Encoder::put_tensor(const Tensor& tensor, Reference as) {
  put_reference(as, parts_.size());
  parts_.push_back(tensor);
}

bool Encoder::try_put_numbers(DType dtype, std::span<const std::byte> bytes) {
  constexpr std::size_t fewest = 128;
  const std::size_t count = bytes.size() / size_of(dtype);
  if (lists_in_place_ || count < fewest || parts_.size() >= Bundle::most_parts / 2) return false;
  Tensor numbers = TensorAccess::allocate(dtype, {count}, allocator_);
  std::memcpy(TensorAccess::buffer(numbers).data(), bytes.data(), bytes.size());
  put_tensor(numbers, Reference::numbers);
  return true;
}

std::uint32_t Encoder::enter(std::size_t size) {
  if (++depth_ <= deepest_value) return checked_length(size);
  throw Error(Code::invalid_argument, fmt::format("the value is nested more than {} deep", deepest_value));
}

void Encoder::begin_list(std::size_t size) { Packer(*this).pack_array(enter(size)); }
void Encoder::begin_map(std::size_t size) { Packer(*this).pack_map(enter(size)); }

Tensor Encoder::finish() {
  Buffer bytes = large_ ? large_.view(0, size_) : Buffer(size_, allocator_);
  if (!large_) std::memcpy(bytes.data(), small_.data(), size_);
  Tensor head = TensorAccess::wrap(DType::u8, {size_}, std::move(bytes));
  if (parts_.empty()) return head;
  return make_bundle(head, std::move(parts_));
}

}  // namespace coterie::detail
