#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string_view>

namespace simulation {

/// SplitMix64. The standard's distributions differ between libraries, so a seed could not be passed on with them.
/// Roll once a statement: compilers evaluate arguments and operands in different orders.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) noexcept : state_(seed) {}

  std::uint64_t roll() noexcept {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31U);
  }

  std::size_t below(std::size_t bound) noexcept { return roll() % bound; }
  std::size_t between(std::size_t least, std::size_t most) noexcept { return least + below(most - least + 1); }
  bool one_in(std::size_t count) noexcept { return below(count) == 0; }
  /// Up to `most`, with every order of magnitude about as likely as any other.
  std::size_t any_scale(std::size_t most) noexcept {
    std::size_t bits = 0;
    while ((most >> bits) > 1) ++bits;
    const std::size_t bound = most >> below(bits + 1);
    return between(bound / 2, bound);
  }

  template <class T>
  T pick(std::initializer_list<T> choices) noexcept {
    return choices.begin()[below(choices.size())];
  }
  template <class Range>
  auto pick_from(const Range& choices) {
    return *std::next(choices.begin(), static_cast<std::ptrdiff_t>(below(choices.size())));
  }

  /// Dice of their own for one part, so that a change in how often it rolls leaves the others alone.
  Dice fork() noexcept { return Dice(roll()); }

 private:
  std::uint64_t state_;
};

/// Sums up everything that happened, in order.
class Digest {
 public:
  void add(std::uint64_t word) noexcept { value_ = Dice(value_ ^ word).roll(); }
  void add(std::string_view text) noexcept {
    std::uint64_t hash = text.size();
    for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3U;
    add(hash);
  }
  std::uint64_t value() const noexcept { return value_; }

 private:
  std::uint64_t value_ = 0;
};

}  // namespace simulation
