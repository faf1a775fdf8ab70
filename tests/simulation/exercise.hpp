#pragma once

// The collectives and messages of the peer programs, and what each must give.

#include <coterie/collective/group.hpp>
#include <coterie/rendezvous/rendezvous.hpp>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include <fmt/format.h>

#include "simulation/world.hpp"

namespace simulation::peers {

/// A tensor's elements in a program's own memory, which is spoilt and freed as soon as the wait on it has ended.
struct OwnMemory {
  OwnMemory(const co::Tensor& input, std::size_t result_size)
      : dtype(input.dtype()), from(input.size()), to(result_size) {
    std::ranges::copy(input.bytes(), std::as_writable_bytes(std::span(from)).begin());
  }
  OwnMemory(const OwnMemory&) = delete;
  OwnMemory& operator=(const OwnMemory&) = delete;
  ~OwnMemory() {
    wait.reset();
    std::ranges::fill(from, 0);
    std::ranges::fill(to, 0);
  }

  co::Elements elements(std::vector<std::uint32_t>& words) const {
    return {dtype, std::as_writable_bytes(std::span(words))};
  }

  /// Gives what is in `result` once `wait` has ended, or nothing for a null one.
  static co::Async<co::Tensor> after_wait(std::unique_ptr<OwnMemory> memory, const std::vector<std::uint32_t>* result) {
    co_await std::move(*memory->wait);
    if (result == nullptr) co_return co::Tensor();
    co_return co::Tensor::from_bytes(memory->dtype, {result->size()}, std::as_bytes(std::span(*result)));
  }

  co::DType dtype;
  std::vector<std::uint32_t> from;
  std::vector<std::uint32_t> to;
  std::optional<co::Async<>> wait;
};

inline co::Async<> send_own(co::Rendezvous rendezvous, co::DeviceName to, std::string channel, co::Tensor tensor) {
  OwnMemory memory(tensor, 0);
  co_await rendezvous.send_from(to, channel, memory.elements(memory.from));
}

inline co::Async<co::Tensor> receive_own(co::Rendezvous rendezvous, co::DeviceName from, std::string channel,
                                         co::Tensor like) {
  OwnMemory memory(like, like.size() + 1);
  const std::size_t count = co_await rendezvous.recv_into(from, channel, memory.elements(memory.to));
  co_return co::Tensor::from_bytes(like.dtype(), like.shape(), std::as_bytes(std::span(memory.to).first(count)));
}

/// One collective, with every member's tensor and a reference for every member's result.
struct Exercise {
  enum class Kind : std::uint8_t {
    all_reduce,
    broadcast,
    all_gather,
    reduce_scatter,
    all_to_all,
    barrier,
    reduce_to_root,
    gather,
    scatter,
    lists
  };

  Exercise(Dice dice, std::size_t members, bool may_be_large) : ranks(members) {
    kind = static_cast<Kind>(dice.below(10));
    root = static_cast<int>(dice.below(ranks));
    // A sum of floats shows the order in which they were added.
    if (dice.one_in(3)) dtype = co::DType::f32;
    if (dtype == co::DType::u32)
      reduce = dice.pick({co::Reduce::sum, co::Reduce::product, co::Reduce::max, co::Reduce::bit_xor});
    width = dice.pick<std::size_t>({1, 1, 3});
    rows = dice.any_scale(100);
    if (may_be_large && dice.one_in(5)) rows = dice.any_scale(6000);
    if (may_be_large && ranks > 1 && dice.one_in(ranks > 8 ? 12 : 5)) {
      constexpr std::size_t segment = 65'536;
      const std::size_t least = ranks <= 3 && dice.one_in(8) ? segment * ranks : segment / (ranks - 1);
      rows = (least / width) + dice.below(40);
    }
    salt = static_cast<std::uint32_t>(dice.roll());
  }

  co::Shape shape(std::size_t count) const { return width == 1 ? co::Shape{count} : co::Shape{count, width}; }

  co::Tensor input(std::size_t rank) const {
    co::Tensor tensor = co::Tensor::empty(dtype, shape(rows));
    fill(tensor.mutable_bytes().data(), rank, 0, rows * width);
    return tensor;
  }

  co::Tensor result(std::size_t rank) const {
    if (kind == Kind::barrier) return {};
    if (kind == Kind::broadcast) return input(static_cast<std::size_t>(root));
    if ((kind == Kind::reduce_to_root || kind == Kind::gather) && std::cmp_not_equal(rank, root)) return {};
    const bool dealt = kind == Kind::reduce_scatter || kind == Kind::all_to_all || kind == Kind::scatter;
    const std::size_t first = dealt ? ((rank * (rows / ranks)) + std::min(rank, rows % ranks)) * width : 0;
    const std::size_t own_rows = dealt ? (rows / ranks) + (rank < rows % ranks ? 1 : 0) : rows;
    const std::size_t count = own_rows * width;
    co::Tensor joined = co::Tensor::empty(dtype, shape(own_rows * ranks));
    std::byte* bytes = joined.mutable_bytes().data();
    for (std::size_t from = 0; from < ranks; ++from) fill(bytes + (4 * from * count), from, first, count);
    if (kind == Kind::all_gather || kind == Kind::all_to_all || kind == Kind::gather || kind == Kind::lists)
      return joined;
    if (kind == Kind::scatter)
      return co::Tensor::from_bytes(dtype, shape(own_rows),
                                    {bytes + (4 * static_cast<std::size_t>(root) * count), 4 * count});
    auto* words = reinterpret_cast<std::uint32_t*>(bytes);
    auto* floats = reinterpret_cast<float*>(bytes);
    for (std::size_t from = count; from < ranks * count; from += count) {
      for (std::size_t i = 0; i < count; ++i) {
        if (dtype == co::DType::f32) {
          floats[i] += floats[from + i];
        } else if (reduce == co::Reduce::bit_xor) {
          words[i] ^= words[from + i];
        } else if (reduce == co::Reduce::max) {
          words[i] = words[i] > words[from + i] ? words[i] : words[from + i];
        } else {
          words[i] = reduce == co::Reduce::sum ? words[i] + words[from + i] : words[i] * words[from + i];
        }
      }
    }
    return co::Tensor::from_bytes(dtype, shape(own_rows), {bytes, 4 * count});
  }

  co::Async<co::Tensor> start_on_own_memory(const co::Group& group, const co::Tensor& tensor) const {
    const co::Tensor expected = result(static_cast<std::size_t>(group.rank()));
    auto memory = std::make_unique<OwnMemory>(tensor, expected.size());
    const bool in_place = kind == Kind::broadcast || (kind == Kind::all_reduce && (salt + group.rank()) % 2 == 0);
    std::vector<std::uint32_t>& output = in_place ? memory->from : memory->to;
    const co::Elements from = memory->elements(memory->from);
    const co::Elements to = memory->elements(output);
    std::optional<co::Async<>>& wait = memory->wait;
    if (kind == Kind::all_reduce) wait.emplace(group.all_reduce_into(from, to, reduce));
    if (kind == Kind::broadcast) wait.emplace(group.broadcast_in_place(to, root));
    if (kind == Kind::all_gather) wait.emplace(group.all_gather_into(from, to));
    if (kind == Kind::reduce_scatter) wait.emplace(group.reduce_scatter_into(from, to, reduce));
    if (kind == Kind::all_to_all) wait.emplace(group.all_to_all_into(from, to));
    if (kind == Kind::reduce_to_root) wait.emplace(group.reduce_into(from, to, root, reduce));
    if (kind == Kind::gather) wait.emplace(group.gather_into(from, to, root));
    if (kind == Kind::scatter) wait.emplace(group.scatter_into(from, to, root));
    return OwnMemory::after_wait(std::move(memory), expected ? &output : nullptr);
  }

  /// Each member may choose `own_memory` for itself.
  co::Async<co::Tensor> start(const co::Group& group, co::Tensor tensor, bool own_memory = false) const {
    if (own_memory && tensor && width == 1 && kind != Kind::barrier && kind != Kind::lists)
      return start_on_own_memory(group, tensor);
    if (kind == Kind::all_reduce) return group.all_reduce(std::move(tensor), reduce);
    if (kind == Kind::broadcast) return group.broadcast(std::move(tensor), root);
    if (kind == Kind::all_gather) return group.all_gather(std::move(tensor));
    if (kind == Kind::reduce_scatter) return group.reduce_scatter(std::move(tensor), reduce);
    if (kind == Kind::all_to_all) return group.all_to_all(std::move(tensor));
    if (kind == Kind::reduce_to_root) return group.reduce(std::move(tensor), root, reduce);
    if (kind == Kind::gather) return group.gather(std::move(tensor), root);
    if (kind == Kind::scatter) return group.scatter(std::move(tensor), root);
    if (kind == Kind::lists && salt % 2 == 0) return join_after(group.all_gather_list(std::move(tensor)));
    if (kind == Kind::lists) return join_after(group.all_to_all_list(std::vector(ranks, tensor)));
    return nothing_after(group.barrier());
  }

  std::string name() const {
    constexpr std::array names{"all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all",
                               "barrier",    "reduce",    "gather",     "scatter",        "a list"};
    return fmt::format("{} of [{},{}]", names.at(static_cast<std::size_t>(kind)), rows, width);
  }

  static co::Async<co::Tensor> nothing_after(co::Async<> wait) {
    co_await std::move(wait);
    co_return co::Tensor();
  }

  static co::Async<co::Tensor> join_after(co::Async<std::vector<co::Tensor>> wait) {
    const std::vector<co::Tensor> list = co_await std::move(wait);
    std::vector<std::byte> bytes;
    for (const co::Tensor& tensor : list) bytes.insert(bytes.end(), tensor.bytes().begin(), tensor.bytes().end());
    std::vector<std::int64_t> extents(list[0].shape().begin(), list[0].shape().end());
    extents[0] *= std::ssize(list);
    co_return co::Tensor::from_bytes(list[0].dtype(), extents, bytes);
  }

  /// With odd words, which as floats lie between 2^-15 and 2.
  void fill(std::byte* out, std::size_t rank, std::size_t first, std::size_t count) const {
    auto word = static_cast<std::uint32_t>(salt + (rank * 0x85ebca6bU) + (first * 0x9e3779b1U));
    for (std::size_t i = 0; i < count; ++i, word += 0x9e3779b1U) {
      const std::uint32_t bits = (word >> 5U) | 0x38000001U;
      std::memcpy(out + (4 * i), &bits, 4);
    }
  }

  std::size_t ranks;
  Kind kind = Kind::barrier;
  co::DType dtype = co::DType::u32;
  co::Reduce reduce = co::Reduce::sum;
  int root = 0;
  std::size_t rows = 0;
  std::size_t width = 1;
  std::uint32_t salt = 0;
};

}  // namespace simulation::peers
