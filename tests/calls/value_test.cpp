#include <coterie/tensor/value.hpp>

#include <cmath>
#include <deque>
#include <list>
#include <map>
#include <set>
#include <unordered_map>

#include "calls/farm.hpp"
#include "session/peer_cluster.hpp"

namespace {

enum class Colour : std::uint8_t { red, green };

struct Branch {
  std::string label;
  std::vector<Branch> children;

  friend bool operator==(const Branch&, const Branch&) = default;
};

class Hidden {
 public:
  Hidden() = default;
  explicit Hidden(int number) : number_(number) {}
  static auto coterie_fields(auto& self) { return std::tie(self.number_); }
  friend bool operator==(const Hidden&, const Hidden&) = default;

 private:
  int number_ = 0;
};

struct Sample {
  std::optional<Colour> colour;
  std::variant<std::monostate, std::int16_t, std::string> choice;
  std::map<std::string, std::vector<co::Tensor>> layers;
  std::tuple<bool, float, std::array<std::uint64_t, 2>> rest;
  Hidden hidden;

  friend bool operator==(const Sample&, const Sample&) = default;
};

Sample sample_with(std::size_t bytes) {
  return {Colour::green,
          std::int16_t{-300},
          {{"a", {ramp(bytes), number(1), ramp(bytes, 5)}}, {"", {}}},
          {true, 0.5F, {0, ~0ULL}},
          Hidden(7)};
}

template <class T>
bool reads_back(const T& value) {
  return co::decode<T>(co::encode(value)) == value;
}

co::Tensor raw(std::string_view bytes) {
  return co::Tensor::from_bytes(co::DType::u8, {bytes.size()}, std::as_bytes(std::span(bytes)));
}

}  // namespace

TEST_CASE("values read back") {
  CHECK(reads_back(sample_with(12)));
  CHECK(reads_back(Sample()));
  CHECK(reads_back(Branch{"root", {{"a", {{"b", {}}}}}}));
  CHECK(reads_back(std::numeric_limits<std::int64_t>::min()));
  CHECK(reads_back(std::string("\xff\0x", 3) + std::string(70'000, 'y')));
  CHECK(reads_back(std::vector<bool>{true, false}));
  CHECK(reads_back(std::vector<std::byte>(300, std::byte{9})));
  CHECK(reads_back(std::set<std::pair<int, char>>{{1, 'a'}, {2, 'b'}}));
  CHECK(reads_back(std::unordered_map<int, std::list<double>>{{1, {0.25}}, {2, {}}}));
  CHECK(std::signbit(co::decode<double>(co::encode(-0.0))));
  for (const int count : {127, 128, 100'000}) {
    const std::vector<int> numbers = numbers_below(count);
    CHECK(std::ranges::equal(co::decode<std::deque<int>>(co::encode(numbers)), numbers));
  }
}

TEST_CASE("a value is MessagePack, after its signature") {
  using namespace std::string_view_literals;
  CHECK(co::encode(std::pair<std::string, std::optional<int>>("a", 300)) == raw("\xb9tuple[str, optional[i32]]\x92\xa1"
                                                                                "a\xcd\x01\x2c"sv));
  CHECK(co::detail::signature_of<Branch>() == "tuple[str, list[...]]");
  CHECK(procedures::score.signature() == "(str, list[f64]) -> f64");
}

TEST_CASE("tensors inside a value are not copied") {
  const Sample sample = sample_with(1024);
  CHECK(co::decode<Sample>(co::encode(sample)).layers.at("a")[0].bytes().data() ==
        sample.layers.at("a")[0].bytes().data());
}

TEST_CASE("what is no such value is refused") {
  using enum co::Code;
  using Numbers = std::vector<std::int8_t>;
  const auto refusal = [](const co::Tensor& encoded) { return error_of([&] { co::decode<Numbers>(encoded); }); };
  check_error(refusal(co::encode(std::vector<float>())), invalid_argument, "list[f32]", "list[i8]");
  check_error(refusal(matrix_m()), invalid_argument, "no encoded value");
  check_error(refusal(raw("\xa0\x91\xcc\xc8")), invalid_argument, "200", "-128 to 127");
  check_error(refusal(raw("\xa0\xdd\xff\xff\xff\xff")), invalid_argument, "no whole MessagePack");
  check_error(refusal(raw("\xa0\x90\x90")), invalid_argument, "no whole MessagePack");
  check_error(refusal(raw("\xa0" + std::string(100'000, '\x91'))), invalid_argument, "nested more than 64");

  const co::Tensor many_nones = raw("\xa0\xdc\xff\xff" + std::string(0xffff, '\xc0'));
  check_error(error_of([&] { co::decode<std::vector<std::optional<std::array<double, 4096>>>>(many_nones); }),
              resource_exhausted, "times its encoded size");
  Branch deep;
  for (int i = 0; i < 40; ++i) deep = {"", {deep}};
  check_error(error_of([&] { co::encode(deep); }), invalid_argument, "nested more than 64");
}

TEST_CASE("values go through channels, in order, and one of another type stays") {
  const PeerCluster peers(2, {.transport = EACH_TRANSPORT});
  for (const std::size_t bytes : {3000 * kib, std::size_t{12}})
    peers.wait(peers.rendezvous(0).send(task(1), "v", sample_with(bytes)));
  CHECK(peers.rendezvous(0).try_send(task(1), "v", "text"));

  const co::Rendezvous channels = peers.rendezvous(1);
  check_error(peers.error_of(channels.recv<int>(task(0), "v")), co::Code::invalid_argument, "not a i32", "stays");
  CHECK(peers.wait(channels.recv<Sample>(task(0), "v")) == sample_with(3000 * kib));
  CHECK(peers.wait(channels.recv<Sample>(task(0), "v")) == sample_with(12));
  CHECK(peers.wait(channels.recv_any("v")).as<std::string>() == "text");
  peers.await_nothing_held({0, 1});
}

TEST_CASE("values go through mailboxes and handles") {
  const Farm farm(2, {.transport = EACH_TRANSPORT});
  const Sample sample = sample_with(300 * kib);
  farm.wait(farm.worker(0).post("box", sample));
  CHECK(farm.wait(farm.servers[0].mailbox("box").recv()).as<Sample>() == sample);
  CHECK(co::decode<Sample>(farm.fetch(farm.worker(0).put(co::encode(sample)).to(farm.worker(1)))) == sample);
}
