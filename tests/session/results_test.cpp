// What each collective gives, against a plain reference.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "session/peer_cluster.hpp"

namespace {

constexpr std::array reductions{co::Reduce::sum, co::Reduce::product, co::Reduce::min, co::Reduce::max,
                                co::Reduce::mean};
constexpr std::array numeric_dtypes{co::DType::i8,  co::DType::i16,  co::DType::i32, co::DType::i64,
                                    co::DType::u8,  co::DType::u16,  co::DType::u32, co::DType::u64,
                                    co::DType::f16, co::DType::bf16, co::DType::f32, co::DType::f64};
constexpr std::size_t segment = 256 * kib;

/// A tensor repeats a random pattern, so that the reference costs little. The length is a prime, and so a share or a
/// segment that is out of place is out of phase.
constexpr std::size_t period = 509;

/// Integers fill their range, so that sums and products wrap. Floats fill their mantissas, so that order shows.
co::Tensor pattern_of(co::DType dtype, int rank) {
  co::Tensor pattern = co::Tensor::empty(dtype, {period});
  std::mt19937_64 random(rank + 1);
  co::detail::visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
    for (T& value : pattern.mutable_values<T>()) {
      const std::uint64_t bits = random();
      const double real = std::ldexp(static_cast<double>(bits | (1ULL << 63U)), static_cast<int>(bits % 5) - 66);
      if constexpr (std::is_same_v<T, bool>) {
        value = bits % 2 == 0;
      } else if constexpr (std::is_integral_v<T>) {
        value = static_cast<T>(bits);
      } else {
        value = static_cast<std::conditional_t<std::is_same_v<T, double>, double, float>>(bits % 2 == 0 ? real : -real);
      }
    }
  });
  return pattern;
}

template <class T>
T reduce_plainly(co::Reduce reduce, const std::vector<const T*>& inputs, std::size_t at) {
  __extension__ using Exact = __int128;
  using Wide = std::conditional_t<std::is_integral_v<T>, Exact, std::conditional_t<sizeof(T) == 8, double, float>>;
  Wide result = +inputs[0][at];
  for (std::size_t rank = 1; rank < inputs.size(); ++rank) {
    const Wide term = +inputs[rank][at];
    if (reduce == co::Reduce::min) {
      result = term < result ? term : result;
    } else if (reduce == co::Reduce::max) {
      result = term > result ? term : result;
    } else if (reduce != co::Reduce::product) {
      result += term;
    } else if constexpr (std::is_integral_v<T>) {
      const std::uint64_t wrapped = static_cast<std::uint64_t>(result) * static_cast<std::uint64_t>(term);
      result = wrapped;
    } else {
      result *= term;
    }
  }
  return static_cast<T>(reduce == co::Reduce::mean ? result / static_cast<Wide>(inputs.size()) : result);
}

co::Tensor reduced(co::Reduce reduce, const std::vector<co::Tensor>& tensors) {
  co::Tensor result = co::Tensor::empty(tensors[0].dtype(), tensors[0].shape());
  co::detail::visit_dtype(result.dtype(), [&]<class T>(std::type_identity<T>) {
    if constexpr (!std::is_same_v<T, bool>) {
      std::vector<const T*> inputs;
      inputs.reserve(tensors.size());
      for (const co::Tensor& tensor : tensors) inputs.push_back(tensor.values<T>().data());
      std::size_t at = 0;
      for (T& value : result.mutable_values<T>()) value = reduce_plainly(reduce, inputs, at++);
    }
  });
  return result;
}

co::Tensor tiled(const co::Tensor& pattern, const co::Shape& shape) {
  co::Tensor tensor = co::Tensor::empty(pattern.dtype(), shape);
  const std::span<std::byte> out = tensor.mutable_bytes();
  for (std::size_t done = 0; done < out.size();) {
    const std::size_t length = std::min(done == 0 ? pattern.size_bytes() : done, out.size() - done);
    std::memcpy(out.data() + done, done == 0 ? pattern.bytes().data() : out.data(), length);
    done += length;
  }
  return tensor;
}

std::int64_t rows_in(const co::Tensor& tensor) { return tensor.shape().rank() == 0 ? 1 : tensor.shape()[0]; }

co::Shape with_rows(const co::Shape& shape, std::int64_t rows) {
  co::Shape changed{rows};
  for (std::size_t axis = 1; axis < shape.rank(); ++axis) changed.push_back(shape[axis]);
  return changed;
}

/// The rows that are dealt to `rank`: lower ranks get one more.
co::Tensor rows_of(const co::Tensor& tensor, int rank, int ranks) {
  const auto count = [&](int of) { return (rows_in(tensor) + ranks - 1 - of) / ranks; };
  const auto bytes = [&](int of) { return with_rows(tensor.shape(), count(of)).elements() * size_of(tensor.dtype()); };
  std::size_t skipped = 0;
  for (int lower = 0; lower < rank; ++lower) skipped += bytes(lower);
  return co::Tensor::from_bytes(tensor.dtype(), with_rows(tensor.shape(), count(rank)),
                                tensor.bytes().subspan(skipped, bytes(rank)));
}

co::Tensor joined(const std::vector<co::Tensor>& parts) {
  const std::int64_t rows = rows_in(parts[0]) * std::ssize(parts);
  co::Tensor whole = co::Tensor::empty(parts[0].dtype(), with_rows(parts[0].shape(), rows));
  std::byte* out = whole.mutable_bytes().data();
  for (const co::Tensor& part : parts) out = std::ranges::copy(part.bytes(), out).out;
  return whole;
}

/// One dtype's inputs on every rank of a group, and the checks of each collective on them.
class Trial {
 public:
  Trial(const PeerCluster& cluster, co::DType dtype) : c_(cluster), ranks_(static_cast<int>(cluster.names.size())) {
    for (const int rank : c_.all()) patterns_.push_back(pattern_of(dtype, rank));
  }

  void check_reductions(const co::Shape& shape, co::Reduce reduce) {
    INFO(to_string(reduce) << " of " << describe(shape));
    co::Tensor& pattern = reduced_[reduce];
    if (!pattern) pattern = reduced(reduce, patterns_);
    const co::Tensor whole = tiled(pattern, shape);
    // Odd ranks keep a copy, and the even ones reduce in place.
    const std::vector<co::Tensor> kept = inputs(shape);
    const auto input = [&](int rank) { return rank % 2 == 1 ? kept[rank] : tiled(patterns_[rank], shape); };
    auto sums = c_.start_on(c_.all(), [&](int rank) { return c_.groups[rank].all_reduce(input(rank), reduce); });
    auto shares = c_.start_on(c_.all(), [&](int rank) { return c_.groups[rank].reduce_scatter(kept[rank], reduce); });
    const int root = next_root_++ % ranks_;
    auto at_root = c_.start_on(c_.all(), [&](int rank) { return c_.groups[rank].reduce(input(rank), root, reduce); });
    for (const int rank : c_.all()) {
      CHECK(sums[rank].get() == whole);
      CHECK((rank == root ? at_root[rank].get() == whole : !at_root[rank].get()));
      CHECK(shares[rank].get() == rows_of(whole, rank, ranks_));
    }
  }

  void check_movements(const co::Shape& shape) {
    const int root = next_root_++ % ranks_;
    INFO(describe(shape) << ", root " << root);
    const std::vector<co::Tensor> given = inputs(shape);
    // Every form of input that a rank other than the root may give.
    const auto offer = [&](int rank) {
      if (rank == root || rank % 3 == 0) return given[rank];
      return rank % 3 == 1 ? co::Tensor() : tiled(patterns_[rank], shape);
    };
    auto copies = c_.start_on(c_.all(), [&](int rank) { return c_.groups[rank].broadcast(offer(rank), root); });
    auto wholes = c_.start_on(c_.all(), [&](int rank) { return c_.groups[rank].all_gather(given[rank]); });
    auto dealt = c_.start_on(c_.all(), [&](int rank) { return c_.groups[rank].all_to_all(given[rank]); });
    auto gathered = c_.start_on(c_.all(), [&](int rank) { return c_.groups[rank].gather(given[rank], root); });
    auto scattered = c_.start_on(c_.all(), [&](int rank) { return c_.groups[rank].scatter(offer(rank), root); });
    const co::Tensor whole = joined(given);
    for (const int rank : c_.all()) {
      std::vector<co::Tensor> parts = given;
      for (co::Tensor& part : parts) part = rows_of(part, rank, ranks_);
      CHECK(copies[rank].get() == given[root]);
      CHECK(wholes[rank].get() == whole);
      CHECK(dealt[rank].get() == joined(parts));
      CHECK((rank == root ? gathered[rank].get() == whole : !gathered[rank].get()));
      CHECK(scattered[rank].get() == parts[root]);
    }
    CHECK(given == inputs(shape));
  }

 private:
  std::string describe(const co::Shape& shape) const {
    return std::string(to_string(patterns_[0].dtype())) + to_string(shape) + " on " + std::to_string(ranks_) + " ranks";
  }
  std::vector<co::Tensor> inputs(const co::Shape& shape) const {
    std::vector<co::Tensor> tensors = patterns_;
    for (co::Tensor& tensor : tensors) tensor = tiled(tensor, shape);
    return tensors;
  }

  const PeerCluster& c_;
  int ranks_;
  int next_root_ = 0;
  std::vector<co::Tensor> patterns_;
  std::map<co::Reduce, co::Tensor> reduced_;
};

/// Of each size, one combination of dtype, reduction, ranks and transport in so many is run.
struct Thinning {
  std::size_t largest_small = 1;
  std::size_t smallest_large = 1;
  std::size_t segments = 1;
};

void check_results(co::Transport transport, int ranks, Thinning one_in) {
  PeerCluster c(ranks, {.transport = transport});
  c.found();
  // From 2 to 5 ranks over two transports, the offset takes eight successive values.
  const std::size_t offset = (2 * ranks) + (transport == co::Transport::tcp ? 1 : 0);
  std::size_t reducing = offset;
  std::size_t moving = offset;
  for (const co::DType dtype : numeric_dtypes) {
    const std::size_t most_small = segment / std::max(ranks - 1, 1) / size_of(dtype);
    // Each rank's share is two segments and a little, and the rows do not divide evenly.
    const std::size_t rows = (ranks * ((2 * segment / size_of(dtype) / 3) + 5)) + 1;
    const std::array<std::pair<co::Shape, std::size_t>, 4> sizes{{{{7, 3, 29}, 1},
                                                                  {{most_small}, one_in.largest_small},
                                                                  {{most_small + 1}, one_in.smallest_large},
                                                                  {{rows, 3}, one_in.segments}}};
    Trial trial(c, dtype);
    for (const co::Reduce reduce : reductions) {
      ++reducing;
      for (const auto& [shape, stride] : sizes) {
        if (reducing % stride == 0) trial.check_reductions(shape, reduce);
      }
    }
    ++moving;
    for (const auto& [shape, stride] : sizes) {
      if (moving % std::min<std::size_t>(stride, 8) == 0) trial.check_movements(shape);
    }
  }
  c.await_nothing_held(c.all());
}

}  // namespace

TEST_CASE("collectives match the reference for every dtype and reduction", "[collective][rank_order][results]") {
  const co::Transport transport = EACH_TRANSPORT;
  check_results(transport, GENERATE(1, 2, 3, 4, 5), {.largest_small = 8, .smallest_large = 8, .segments = 32});
}

TEST_CASE("collectives match the reference in every combination", "[.][exhaustive]") {
  const co::Transport transport = EACH_TRANSPORT;
  check_results(transport, GENERATE(1, 2, 3, 4, 5), {});
}

TEST_CASE("collectives take scalars, empty tensors, and fewer elements or rows than ranks", "[collective]") {
  const co::Transport transport = EACH_TRANSPORT;
  PeerCluster c(GENERATE(1, 2, 5), {.transport = transport});
  c.found();
  Trial floats(c, co::DType::f32);
  Trial booleans(c, co::DType::boolean);
  for (const co::Shape& shape :
       std::vector<co::Shape>{{}, {0}, {1, 0, 2}, {0, 3}, {1}, {3}, {1, 66'000}, {3, 22'000}}) {
    floats.check_reductions(shape, co::Reduce::mean);
    floats.check_movements(shape);
    booleans.check_movements(shape);
  }
}

TEST_CASE("a share of more segments than may be on their way at once arrives whole", "[collective]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT}, {1});
  c.found();
  Trial trial(c, co::DType::f64);
  const co::Shape shape{(2 * 11 * segment / 8) + 1};
  trial.check_reductions(shape, co::Reduce::sum);
  trial.check_movements(shape);
}

TEST_CASE("the bits are the same on every member and rerun, whoever comes first", "[rank_order]") {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const std::vector<float> awkward{1e30F, 1, -1e30F, 0.F, -0.F, std::nanf("1"), infinity, -infinity, 1e-40F, 3, -0.1F};
  std::vector<co::Tensor> patterns;
  std::mt19937 random(5);
  for (int rank = 0; rank < 5; ++rank) {
    for (float& value : patterns.emplace_back(co::Tensor::empty(co::DType::f32, {period})).mutable_values<float>()) {
      value = awkward[random() % awkward.size()];
    }
  }
  std::map<std::pair<co::Reduce, std::size_t>, co::Tensor> first;
  for (const co::Transport transport : {co::Transport::tcp, co::Transport::automatic}) {
    PeerCluster c(5, {.transport = transport}, {1, 3});
    c.found();
    std::vector<int> order = c.all();
    for (const co::Reduce reduce : reductions) {
      for (const std::size_t count : {period, 33 * period}) {
        INFO(to_string(reduce) << " of " << count);
        std::shuffle(order.begin(), order.end(), random);
        const auto call = [&](int rank) { return c.groups[rank].all_reduce(tiled(patterns[rank], {count}), reduce); };
        for (const co::Tensor& result : c.wait_on(order, call)) {
          CHECK(result == first.try_emplace({reduce, count}, result).first->second);
        }
      }
    }
  }
}

TEST_CASE("a large tensor is reduced in place if it is moved in, and is otherwise untouched", "[collective][channel]") {
  const co::Transport transport = EACH_TRANSPORT;
  PeerCluster c(GENERATE(1, 2, 3), {.transport = transport});
  c.found();
  for (const std::size_t bytes : {std::size_t{64}, 900 * kib}) {
    const co::Tensor expected = sum_of_ramps(bytes, c.all());
    std::vector<const std::byte*> places;
    const std::vector<co::Tensor> moved = c.wait_on(c.all(), [&](int rank) {
      co::Tensor own = ramp(bytes, rank);
      places.push_back(own.bytes().data());
      return c.groups[rank].all_reduce(std::move(own));
    });
    std::vector<co::Tensor> kept;
    const auto keep = [&](int rank) { return c.groups[rank].all_reduce(kept.emplace_back(ramp(bytes, rank))); };
    std::vector<co::Tensor> copied = c.wait_on(c.all(), keep);
    // Nothing else shares these, but their memory is the caller's.
    const auto wrap = [&](int rank) {
      return c.groups[rank].all_reduce(co::Tensor::wrap<int>({bytes / 4}, kept[rank].values<int>(), [kept] {}));
    };
    const std::vector<co::Tensor> wrapped = c.wait_on(c.all(), wrap);
    for (const int rank : c.all()) {
      if (bytes > segment) CHECK(moved[rank].bytes().data() == places[rank]);
      CHECK(moved[rank] == expected);
      CHECK(wrapped[rank] == expected);
      CHECK(copied[rank] == expected);
      // A write to a result reaches neither an input nor the results that are checked next.
      copied[rank].mutable_values<int>()[0] = -1;
      CHECK(kept[rank] == ramp(bytes, rank));
    }
  }
}
