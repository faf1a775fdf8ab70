// Encoded values, as a peer sends them to a procedure or through a channel.

#include <coterie/tensor/value.hpp>

#include <map>
#include <set>

#include "fuzz/target.hpp"

namespace fuzz {
namespace {

using coterie::Code;
using coterie::Tensor;

struct Tree {
  std::string label;
  std::vector<Tree> children;
};

struct Record {
  std::optional<std::int8_t> small;
  std::variant<std::monostate, bool, std::uint64_t, std::vector<std::byte>> choice;
  std::map<std::string, std::vector<double>> series;
  std::set<std::pair<int, std::string>> keys;
  std::array<float, 2> point{};
  std::vector<Tensor> tensors;
  Tree tree;
};

/// Two kinds of it are far larger than their encoding.
using Inflating = std::vector<std::optional<std::array<double, 4096>>>;

Tensor with_parts(std::string_view input) {
  Tensor head = Tensor::from_bytes(coterie::DType::u8, {input.size()}, std::as_bytes(std::span(input)));
  if (input.empty()) return head;
  return coterie::detail::make_bundle(head, {Tensor::zeros(coterie::DType::f64, {200}), Tensor::scalar(1)});
}

template <class T>
void read_as(const Tensor& encoded) {
  const auto value =
      unless_refused({Code::invalid_argument, Code::resource_exhausted}, [&] { return coterie::decode<T>(encoded); });
  if (!value) return;
  const Tensor again = coterie::encode(*value);
  require(coterie::encode(coterie::decode<T>(again)) == again, "a value that was read encodes to one that reads back");
}

void run_values(std::string_view input) {
  const Tensor encoded = with_parts(input);
  read_as<Record>(encoded);
  read_as<Tree>(encoded);
  read_as<Inflating>(encoded);
  const auto text =
      unless_refused({Code::invalid_argument}, [&] { return coterie::detail::Decoder(encoded, {}).describe(100); });
  require(!text || text->size() < 1000, "a description is short");
}

/// With its signature, and without.
template <class T>
void add_seeds(Strings& seeds, const T& value) {
  const Tensor encoded = coterie::encode(value);
  const auto text = [](std::span<const std::byte> bytes) {
    return std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  seeds.push_back(text(encoded.bytes()));
  seeds.push_back("\xa0" + text(coterie::detail::Envelope(encoded).value));
}

Strings value_seeds() {
  Strings seeds{"\xa0\xdd\xff\xff\xff\xff", "\xa0" + std::string(100, '\x91')};
  const Tree tree{"root", {{"leaf", {}}, {"", {{"deep", {}}}}}};
  add_seeds(seeds, tree);
  add_seeds(seeds, Record());
  add_seeds(seeds, Inflating(3));
  add_seeds(seeds, Record{-3,
                          std::vector<std::byte>(3),
                          {{"a", std::vector<double>(200)}, {"b", {0.5, -1}}},
                          {{1, "x"}, {-70'000, ""}},
                          {1, 2},
                          {Tensor::scalar(1)},
                          tree});
  return seeds;
}

}  // namespace

Target values() {
  return {"values", run_values, value_seeds, {"\xa0", "\xc0", "\x92", "\xd6\x01", "\xd6\x03", "\xdc\xff\xff", "\xcb"}};
}

}  // namespace fuzz
