#pragma once

#include <coterie/kernel/op.hpp>

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

namespace coterie::detail {

template <class T>
inline constexpr bool is_input = std::is_same_v<T, Tensor> || std::is_same_v<T, const Tensor&>;

/// How many outputs a kernel's return type stands for; -1 if it stands for none of ours.
template <class Return>
inline constexpr int output_count = std::is_void_v<Return> ? 0 : (std::is_same_v<Return, Tensor> ? 1 : -1);
template <class... T>
inline constexpr int output_count<std::tuple<T...>> = (std::is_same_v<T, Tensor> && ...) ? int{sizeof...(T)} : -1;

template <class Function>
struct Signature {
  static constexpr bool fits = false;
};
template <class Return, class... Inputs>
struct Signature<std::function<Return(Inputs...)>> {
  static constexpr bool takes_call = false;
  static constexpr std::size_t inputs = sizeof...(Inputs);
  static constexpr int outputs = output_count<Return>;
  static constexpr bool fits = outputs >= 0 && (is_input<Inputs> && ...);
};
template <class Return, class... Inputs>
struct Signature<std::function<Return(Call&, Inputs...)>> : Signature<std::function<Return(Inputs...)>> {
  static constexpr bool takes_call = true;
};

template <class F>
using SignatureOf = Signature<decltype(std::function(std::declval<F>()))>;

template <class F>
concept PlainKernel = SignatureOf<F>::fits;

template <PlainKernel F>
Op make_op(std::string name, F function) {
  using S = SignatureOf<F>;
  Op op{.name = std::move(name), .min_inputs = S::inputs, .max_inputs = S::inputs, .outputs = S::outputs};
  op.kernel = [function = std::move(function)](Call& call, std::span<Tensor> inputs,
                                               std::span<Tensor> outputs) mutable {
    const auto apply = [&]<std::size_t... I>(std::index_sequence<I...>) {
      if constexpr (S::takes_call) {
        return function(call, std::move(inputs[I])...);
      } else {
        return function(std::move(inputs[I])...);
      }
    };
    constexpr auto each_input = std::make_index_sequence<S::inputs>();
    using Return = decltype(apply(each_input));
    if constexpr (std::is_void_v<Return>) {
      apply(each_input);
    } else if constexpr (std::is_same_v<Return, Tensor>) {
      outputs[0] = apply(each_input);
    } else {
      std::size_t next = 0;
      std::apply([&](auto&&... results) { ((outputs[next++] = std::forward<decltype(results)>(results)), ...); },
                 apply(each_input));
    }
  };
  return op;
}

}  // namespace coterie::detail
