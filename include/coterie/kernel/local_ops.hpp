#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/kernel/registry.hpp>

#include <array>
#include <cstddef>
#include <iterator>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace coterie {

/// Runs ops on this process's own tensors, on the calling thread, with no context and no loop: for a peer, or inside a
/// kernel. Copies share their threads and resources, and may be used from several threads at once.
class LocalOps {
 public:
  /// Large ops are spread over that many threads, the caller's among them; zero means one for each core.
  explicit LocalOps(Registry ops = Registry::standard(), std::size_t threads = 1);

  /// Gives the op's output, or an empty tensor if it has none. The arguments are tensors, `attr(name, value)` and
  /// ranges of them; the memory of a tensor that is moved in may become the result's. Throws what the op would fail
  /// with, `not_found` for an unknown one, and `unimplemented` for a procedure or a kernel that is a coroutine.
  template <class... Args>
  Tensor run(std::string_view op, Args&&... args) const {
    return std::move(run<1>(op, std::forward<Args>(args)...)[0]);
  }
  /// `run` for an op with `N` outputs.
  template <std::size_t N, class... Args>
  std::array<Tensor, N> run(std::string_view op, Args&&... args) const {
    Given given;
    (given.add(std::forward<Args>(args)), ...);
    std::array<Tensor, N> outputs;
    invoke(op, given, outputs);
    return outputs;
  }

 private:
  struct State;

  struct Given {
    template <class T>
    void add(T&& argument) {
      if constexpr (std::is_same_v<std::remove_cvref_t<T>, Tensor>) {
        inputs.push_back(std::forward<T>(argument));
      } else if constexpr (std::is_same_v<std::remove_cvref_t<T>, Attribute>) {
        attributes.push_back(std::forward<T>(argument));
      } else if constexpr (requires { std::begin(argument); }) {
        for (const auto& element : argument) add(element);
      } else {
        static_assert(sizeof(T) == 0, "a local op's arguments are tensors, coterie::attr(...), or ranges of them");
      }
    }

    std::vector<Tensor> inputs;
    std::vector<Attribute> attributes;
  };

  void invoke(std::string_view name, Given& given, std::span<Tensor> outputs) const;

  std::shared_ptr<const State> state_;
};

}  // namespace coterie
