#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Reads an op's inputs and outputs off its kernel's signature, and erases that signature.

#include <coterie/base/asio.hpp>
#include <coterie/kernel/op.hpp>
#include <coterie/rendezvous/mailbox.hpp>
#include <coterie/rendezvous/rendezvous.hpp>

#include <array>
#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace coterie::detail {

struct CoroutineKernel {
  /// The caller keeps the arguments and this object alive until the coroutine has ended.
  std::function<Async<>(Call& call, std::span<Tensor> inputs, std::span<Tensor> outputs)> run;
};

template <class T>
inline constexpr bool is_input = std::is_same_v<T, Tensor> || std::is_same_v<T, const Tensor&>;

/// Whether `T` is a last parameter that takes all the remaining inputs.
template <class T>
inline constexpr bool is_input_list =
    std::is_same_v<T, std::vector<Tensor>> || std::is_same_v<T, const std::vector<Tensor>&> ||
    std::is_same_v<T, std::span<Tensor>> || std::is_same_v<T, std::span<const Tensor>>;

template <class... Parameters>
struct InputsOf {
  using Last = std::tuple_element_t<sizeof...(Parameters), std::tuple<Tensor, Parameters...>>;
  static constexpr bool open_ended = is_input_list<Last>;
  static constexpr std::size_t fixed = sizeof...(Parameters) - (open_ended ? 1 : 0);
  static constexpr bool fit = (std::size_t{is_input<Parameters>} + ... + 0) == fixed;
};

/// How many outputs a kernel's result type stands for; -1 if a kernel cannot return that type.
template <class Result>
inline constexpr int output_count = std::is_void_v<Result> ? 0 : (std::is_same_v<Result, Tensor> ? 1 : -1);
template <class... T>
inline constexpr int output_count<std::tuple<T...>> =
    std::conjunction_v<std::is_same<T, Tensor>...> ? int{sizeof...(T)} : -1;
template <>
inline constexpr int output_count<std::pair<Tensor, Tensor>> = 2;
template <std::size_t N>
inline constexpr int output_count<std::array<Tensor, N>> = int{N};

template <class Return>
struct OutputsOf {
  using Result = Return;
  static constexpr bool awaited = false;
};
template <class T>
struct OutputsOf<Async<T>> {
  using Result = T;
  static constexpr bool awaited = true;
};

template <class Function>
struct Signature;
template <class Return, class... Parameters>
struct Signature<std::function<Return(Parameters...)>> : InputsOf<Parameters...>, OutputsOf<Return> {
  static constexpr bool takes_call = false;
};
template <class Return, class... Parameters>
struct Signature<std::function<Return(Call&, Parameters...)>> : InputsOf<Parameters...>, OutputsOf<Return> {
  static constexpr bool takes_call = true;
};
template <class Return, class... Parameters>
struct Signature<std::function<Return(const Call&, Parameters...)>>
    : Signature<std::function<Return(Call&, Parameters...)>> {};

template <class F>
using SignatureOf = Signature<decltype(std::function(std::declval<F>()))>;

template <class F>
concept FittingKernel =
    std::is_copy_constructible_v<F> && SignatureOf<F>::fit && output_count<typename SignatureOf<F>::Result> >= 0;

/// The arguments of one run. They outlive a coroutine kernel, so it may take them by reference.
template <class S>
class BoundArguments {
 public:
  BoundArguments(Call& call, std::span<Tensor> inputs) : call_(call), inputs_(inputs) {
    if constexpr (S::open_ended) {
      rest_.assign(std::make_move_iterator(inputs.begin() + S::fixed), std::make_move_iterator(inputs.end()));
    }
  }

  template <class F>
  decltype(auto) apply(F& kernel) {
    return apply(kernel, std::make_index_sequence<S::fixed>());
  }

 private:
  template <class F, std::size_t... I>
  decltype(auto) apply(F& kernel, std::index_sequence<I...> /*places*/) {
    if constexpr (!S::open_ended) {
      return with_call(kernel, std::move(inputs_[I])...);
    } else if constexpr (std::is_same_v<typename S::Last, std::span<Tensor>>) {
      return with_call(kernel, std::move(inputs_[I])..., rest_);
    } else {
      return with_call(kernel, std::move(inputs_[I])..., std::move(rest_));
    }
  }

  template <class F, class... Inputs>
  decltype(auto) with_call(F& kernel, Inputs&&... inputs) {
    if constexpr (S::takes_call) {
      return kernel(call_, std::forward<Inputs>(inputs)...);
    } else {
      return kernel(std::forward<Inputs>(inputs)...);
    }
  }

  Call& call_;
  std::span<Tensor> inputs_;
  std::vector<Tensor> rest_;
};

template <class Result>
void store(Result result, std::span<Tensor> outputs) {
  if constexpr (std::is_same_v<Result, Tensor>) {
    outputs[0] = std::move(result);
  } else {
    auto output = outputs.begin();
    std::apply([&](auto&... tensors) { ((*output++ = std::move(tensors)), ...); }, result);
  }
}

template <class S, class F>
Async<> await_kernel(F& kernel, Call& call, std::span<Tensor> inputs, std::span<Tensor> outputs) {
  BoundArguments<S> arguments(call, inputs);
  if constexpr (std::is_void_v<typename S::Result>) {
    co_await arguments.apply(kernel);
  } else {
    store(co_await arguments.apply(kernel), outputs);
  }
}

template <FittingKernel F>
Op make_op(std::string name, F kernel) {
  using S = SignatureOf<F>;
  Op op{.name = std::move(name),
        .min_inputs = S::fixed,
        .max_inputs = S::open_ended ? Op::any_number : S::fixed,
        .outputs = output_count<typename S::Result>};
  auto erased = [kernel = std::move(kernel)](Call& call, std::span<Tensor> inputs,
                                             [[maybe_unused]] std::span<Tensor> outputs) mutable {
    if constexpr (S::awaited) {
      return await_kernel<S>(kernel, call, inputs, outputs);
    } else if constexpr (std::is_void_v<typename S::Result>) {
      BoundArguments<S>(call, inputs).apply(kernel);
    } else {
      store(BoundArguments<S>(call, inputs).apply(kernel), outputs);
    }
  };
  if constexpr (S::awaited) {
    op.coroutine = std::make_shared<const CoroutineKernel>(CoroutineKernel{std::move(erased)});
  } else {
    op.kernel = std::move(erased);
  }
  return op;
}

}  // namespace coterie::detail
