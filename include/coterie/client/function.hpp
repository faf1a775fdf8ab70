#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/client/step.hpp>

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace coterie {
namespace detail {
class FunctionState;
}

/// Ops that `Context::trace` recorded, on any number of tasks. Each task is sent its part once, and then one message a
/// call. Calls never wait and may overlap, and outputs stay where they are made. Copies share it, and may be used from
/// any thread; its parts are freed with the last.
class Function {
 public:
  Function() = default;

  /// Calls a function with one output; one with none gives a handle to wait on. The arguments are handles, tensors and
  /// ranges of them. Like `Device::run` it throws for a wrong call, and leaves later failures in the handles.
  template <class... Args>
  Handle operator()(Args&&... args) const {
    return call<1>(std::forward<Args>(args)...)[0];
  }
  /// Calls a function with `N` outputs.
  template <std::size_t N, class... Args>
  std::array<Handle, N> call(Args&&... args) const {
    std::array<Handle, N> results;
    issue(detail::gather(std::forward<Args>(args)...), results);
    return results;
  }
  /// Calls a function with any number of outputs.
  template <class... Args>
  std::vector<Handle> call_all(Args&&... args) const {
    std::vector<Handle> results(outputs());
    issue(detail::gather(std::forward<Args>(args)...), results);
    return results;
  }

  /// The same function, but its calls run in `step`.
  Function in(const Step& step) const;

  /// The name given to `Context::trace`.
  std::string name() const;
  /// How many handles its body took.
  std::size_t inputs() const;
  /// How many handles its body returned.
  std::size_t outputs() const;

  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  friend struct detail::ClientAccess;

  void issue(const detail::Arguments& arguments, std::span<Handle> results) const;

  std::shared_ptr<detail::FunctionState> state_;
  std::shared_ptr<detail::StepState> step_;
};

namespace detail {

inline constexpr std::size_t most_parameters = 16;

template <class Body, std::size_t... I>
constexpr bool takes_handles(std::index_sequence<I...> /*places*/) {
  return std::is_invocable_v<Body&, decltype(std::declval<std::span<Handle>>()[I])...>;
}

/// How many handles `Body` takes; more than `most_parameters` if it takes anything else.
template <class Body, std::size_t N = 0>
constexpr std::size_t count_parameters() {
  if constexpr (N > most_parameters || takes_handles<Body>(std::make_index_sequence<N>())) {
    return N;
  } else {
    return count_parameters<Body, N + 1>();
  }
}

/// Calls `body`, and lists what it returns: nothing, a handle, or a range or a tuple of them.
template <class Body, std::size_t... I>
std::vector<Handle> record(Body& body, [[maybe_unused]] std::span<Handle> parameters,
                           std::index_sequence<I...> /*places*/) {
  using Result = std::remove_cvref_t<decltype(body(parameters[I]...))>;
  if constexpr (std::is_void_v<Result>) {
    body(parameters[I]...);
    return {};
  } else if constexpr (std::is_same_v<Result, Handle>) {
    return {body(parameters[I]...)};
  } else if constexpr (requires(Result range) { std::begin(range); }) {
    const Result range = body(parameters[I]...);
    return {std::begin(range), std::end(range)};
  } else {
    return std::apply([](const auto&... handles) { return std::vector<Handle>{handles...}; }, body(parameters[I]...));
  }
}

}  // namespace detail
}  // namespace coterie
