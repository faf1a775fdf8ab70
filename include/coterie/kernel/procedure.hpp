#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/kernel/signature.hpp>
#include <coterie/tensor/value.hpp>

#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

namespace coterie {

template <class Signature>
class Procedure;

/// The name and the type of a function that runs on a worker, which both sides share:
/// `constexpr Procedure<std::int64_t(std::string, std::vector<double>)> score{"score"};`.
///
/// The worker gives it a body with `Registry::add`, and the client calls it with `Device::call` or through a `Pool`.
/// Its parameters and its result are any values that `encode` takes, and the result may be `void`.
template <class R, class... Parameters>
class Procedure<R(Parameters...)> {
 public:
  /// The characters of `name` must outlive this object.
  constexpr explicit Procedure(std::string_view name) noexcept : name_(name) {}

  constexpr std::string_view name() const noexcept { return name_; }

  /// Its type as the two sides compare it, such as `(str, list[f64]) -> i64`. A struct counts as a tuple of its fields.
  static const std::string& signature() {
    static const std::string& signature = *new std::string([] {  // never destroyed, like `signature_of`
      std::string text = "(";
      if constexpr (is_valid) {
        detail::append_signatures(text, detail::Types<std::remove_cvref_t<Parameters>...>());
        detail::append_signature<R>(text += ") -> ");
      }
      return text;
    }());
    return signature;
  }

  /// For the library: false after the compile error for a type that cannot travel.
  static constexpr bool is_valid =
      (detail::check_value<R>() && ... && detail::check_value<std::remove_cvref_t<Parameters>>());

 private:
  static_assert(std::is_class_v<std::bool_constant<is_valid>>,
                "this only makes the compiler check the types where the procedure is declared");

  std::string_view name_;
};

namespace detail {

/// The procedure by which the Python package runs pickled functions.
inline constexpr std::string_view pickle_procedure = "PythonFunction";

template <class R, class Returned>
concept Gives = std::is_same_v<Returned, Async<R>> || std::is_convertible_v<Returned, R>;

template <class F, class R, class... Parameters>
concept BodyWithCall = Gives<R, std::invoke_result_t<F&, Call&, Parameters...>>;

template <class F, class R, class... Parameters>
concept FittingBody = std::is_copy_constructible_v<F> &&
                      (BodyWithCall<F, R, Parameters...> || Gives<R, std::invoke_result_t<F&, Parameters...>>);

/// Decodes a procedure's arguments, calls its body, and encodes the result.
template <class R, class... Parameters>
struct ProcedureKernel {
  using Arguments = std::tuple<Parameters...>;

  static Arguments decode_arguments(std::span<Tensor> inputs) {
    Decoder in(inputs[0], {}, inputs.subspan(1));
    auto arguments = read_value<Arguments>(in);
    for (Tensor& input : inputs) input = {};  // so that the body can write to its tensors in place
    return arguments;
  }

  template <class F>
  static decltype(auto) apply(F& body, Call& call, Arguments& arguments) {
    return std::apply(
        [&](Parameters&... each) -> decltype(auto) {
          if constexpr (BodyWithCall<F, R, Parameters...>) {
            return body(call, std::move(each)...);
          } else {
            return body(std::move(each)...);
          }
        },
        arguments);
  }

  static Tensor encode_result(const Call& call, const Stored<R>& result) {
    Encoder out({}, CallAccess::device_context(call).allocator);
    write_value(out, result);
    return out.finish();
  }

  template <class F>
  static void run(F& body, Call& call, std::span<Tensor> inputs, std::span<Tensor> outputs) {
    Arguments arguments = decode_arguments(inputs);
    if constexpr (std::is_void_v<R>) {
      apply(body, call, arguments);
      outputs[0] = encode_result(call, {});
    } else {
      outputs[0] = encode_result(call, apply(body, call, arguments));
    }
  }

  /// Takes a `std::function` for the reason that `await_callback` does.
  static Async<> await(const std::function<Async<R>(Call&, Arguments&)>* body, Call* call, std::span<Tensor> inputs,
                       std::span<Tensor> outputs) {
    Arguments arguments = decode_arguments(inputs);
    if constexpr (std::is_void_v<R>) {
      co_await (*body)(*call, arguments);
      outputs[0] = encode_result(*call, {});
    } else {
      const R result = co_await (*body)(*call, arguments);
      outputs[0] = encode_result(*call, result);
    }
  }

  template <class F>
  static Op make(std::string_view name, const std::string& signature, F body) {
    Op op{.name = std::string(name), .min_inputs = 1, .max_inputs = Op::any_number, .signature = signature};
    if constexpr (std::is_same_v<decltype(apply(body, std::declval<Call&>(), std::declval<Arguments&>())), Async<R>>) {
      const std::function<Async<R>(Call&, Arguments&)> erased =
          [body = std::move(body)](Call& call, Arguments& arguments) mutable { return apply(body, call, arguments); };
      op.coroutine = std::make_shared<const CoroutineKernel>(
          CoroutineKernel{[erased](Call& call, std::span<Tensor> inputs, std::span<Tensor> outputs) {
            return await(&erased, &call, inputs, outputs);
          }});
    } else {
      op.kernel = [body = std::move(body)](Call& call, std::span<Tensor> inputs, std::span<Tensor> outputs) mutable {
        run(body, call, inputs, outputs);
      };
    }
    return op;
  }
};

}  // namespace detail
}  // namespace coterie
