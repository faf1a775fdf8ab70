// The list collectives, and the bitwise reductions.

#include "session/peer_cluster.hpp"

namespace {

using List = std::vector<co::Tensor>;

/// What rank `from` has for rank `to`: one of several dtypes, ranks and sizes, with values that tell the two apart.
co::Tensor parcel(int from, int to, int round) {
  const int first = (100 * from) + to;
  switch ((from + (2 * to) + round) % 6) {
    case 0:
      return {};
    case 1:
      return co::Tensor::scalar<double>(first);
    case 2:
      return co::Tensor::zeros(co::DType::f16, {from + 1, 0, to + 1});
    case 3:
      return co::Tensor::of<bool>({1, 2}, {from % 2 == 0, to % 2 == 0});
    case 4:
      return ramp(24, first).reshaped({2, 1, 3});
    default:
      return ramp((2300 * kib) + (4 * std::size_t{1} * first), first);  // more segments than the window has
  }
}

bool same(const co::Tensor& a, const co::Tensor& b) { return a ? a == b : !b; }

}  // namespace

TEST_CASE("list collectives carry tensors of any dtypes and shapes", "[collective]") {
  const co::Transport transport = EACH_TRANSPORT;
  PeerCluster c(GENERATE(1, 2, 5), {.transport = transport});
  c.found();
  for (int round = 0; round < 6; round += c.all().size() > 2 ? 3 : 1) {
    auto dealt = c.start_on(c.all(), [&](int from) {
      List list;
      for (const int to : c.all()) list.push_back(parcel(from, to, round));
      return c.groups[from].all_to_all_list(std::move(list));
    });
    auto gathered =
        c.start_on(c.all(), [&](int from) { return c.groups[from].all_gather_list(parcel(from, 0, round)); });
    for (const int to : c.all()) {
      const List mine = dealt[to].get();
      const List all = gathered[to].get();
      REQUIRE(mine.size() == c.all().size());
      REQUIRE(all.size() == c.all().size());
      for (const int from : c.all()) {
        INFO("round " << round << ", from " << from << " to " << to);
        CHECK(same(mine[from], parcel(from, to, round)));
        CHECK(same(all[from], parcel(from, 0, round)));
      }
    }
  }
  c.await_nothing_held(c.all());
}

TEST_CASE("a list of the wrong length is refused on every member", "[mismatch]") {
  PeerCluster c(3);
  c.found();
  for (const std::size_t length : {0, 2, 4}) {
    const auto deal = [&](int rank) { return c.groups[rank].all_to_all_list(List(rank == 1 ? length : 3, number(1))); };
    for (Pending<List>& call : c.start_on(c.all(), deal))
      check_blames(call.error(), co::Code::invalid_argument, 1, "list has " + std::to_string(length),
                   "all_to_all_list");
  }
  const auto differ = [&](int rank) {
    return rank == 2 ? c.groups[rank].all_gather_list(number(1)) : c.groups[rank].all_to_all_list(List(3));
  };
  for (Pending<List>& call : c.start_on(c.all(), differ))
    check_blames(call.error(), co::Code::invalid_argument, 2, "kind");
  c.check_sums(c.all());
}

TEST_CASE("bitwise reductions take integers and booleans", "[collective]") {
  PeerCluster c(GENERATE(1, 2, 3));
  c.found();
  const co::Reduce reduce = GENERATE(co::Reduce::bit_and, co::Reduce::bit_or, co::Reduce::bit_xor);
  for (const co::DType dtype : {co::DType::boolean, co::DType::i8, co::DType::u16, co::DType::i64}) {
    for (const std::size_t count : {std::size_t{1}, std::size_t{77}, (300 * kib / size_of(dtype)) + 3}) {
      INFO(to_string(reduce) << " of " << count << ' ' << to_string(dtype));
      const auto input = [&](int rank) {
        co::Tensor tensor = co::Tensor::empty(dtype, {count});
        std::uint32_t word = rank + 1;
        for (std::byte& byte : tensor.mutable_bytes())
          byte = static_cast<std::byte>((word = (word * 69069) + 1) >> (dtype == co::DType::boolean ? 31U : 24U));
        return tensor;
      };
      co::Tensor expected = input(0);
      for (const int rank : without(c.all(), 0)) {
        const co::Tensor term = input(rank);
        const std::byte* next = term.bytes().data();
        for (std::byte& byte : expected.mutable_bytes()) {
          if (reduce == co::Reduce::bit_and) byte &= *next;
          if (reduce == co::Reduce::bit_or) byte |= *next;
          if (reduce == co::Reduce::bit_xor) byte ^= *next;
          ++next;
        }
      }
      for (const co::Tensor& result :
           c.wait_on(c.all(), [&](int rank) { return c.groups[rank].all_reduce(input(rank), reduce); }))
        CHECK(result == expected);
    }
  }
  const auto of_floats = [&](int rank) { return c.groups[rank].reduce(co::Tensor::scalar(1.0F), 0, reduce); };
  for (Pending<co::Tensor>& call : c.start_on(c.all(), of_floats))
    check_error(call.error(), co::Code::invalid_argument, "f32", std::string(to_string(reduce)));
}
