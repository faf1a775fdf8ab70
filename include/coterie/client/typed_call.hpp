#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Encodes a call's arguments, and decodes its result.

#include <coterie/client/remote_call.hpp>
#include <coterie/kernel/procedure.hpp>

#include <type_traits>
#include <utility>
#include <vector>

namespace coterie::detail {

template <class Given, class Parameter>
concept ArgumentFor = std::is_convertible_v<const Given&, Parameter> || std::is_same_v<ValueOf<Given>, Parameter> ||
                      std::is_same_v<Types<Given, Parameter>, Types<Handle, Tensor>> ||
                      std::is_same_v<Types<Given, Parameter>, Types<std::vector<Handle>, std::vector<Tensor>>>;

/// Makes one short error for arguments that do not fit. The caller then compiles nothing more of the call.
template <class R, class... Parameters, class... Given>
consteval bool check_arguments(const Procedure<R(Parameters...)>* /*procedure*/, Types<Given...> /*given*/) {
  constexpr bool enough = sizeof...(Given) == sizeof...(Parameters);
  static_assert(enough, "a call takes one argument for each parameter of its procedure");
  if constexpr (enough) {
    constexpr bool fit = (ArgumentFor<Given, std::remove_cvref_t<Parameters>> && ...);
    static_assert(fit, "each argument must convert to its parameter's type; a coterie::Handle may stand for a Tensor");
    return fit && Procedure<R(Parameters...)>::is_valid;
  }
  return false;
}

template <class Parameter, class Given>
void write_argument(Encoder& out, const Given& given, [[maybe_unused]] std::vector<Handle>& handles) {
  if constexpr (std::is_same_v<Given, Handle>) {
    out.put_reference(Reference::operand, handles.size());
    handles.push_back(given);
  } else if constexpr (std::is_same_v<Given, std::vector<Handle>>) {
    out.begin_list(given.size());
    for (const Handle& handle : given) write_argument<Tensor>(out, handle, handles);
    out.end();
  } else {
    write_as<Parameter>(out, given);
  }
}

template <class R, class... Parameters, class... Given>
CallPtr encode_call(const Procedure<R(Parameters...)>& procedure, const Given&... arguments) {
  if constexpr (check_arguments(static_cast<const Procedure<R(Parameters...)>*>(nullptr), Types<Given...>())) {
    std::vector<Handle> handles;
    Encoder out({});
    out.begin_list(sizeof...(Given));
    (write_argument<std::remove_cvref_t<Parameters>>(out, arguments, handles), ...);
    return make_call(procedure.name(), procedure.signature(), out.finish(), std::move(handles));
  }
  return nullptr;
}

template <class R>
Stored<R> decode_result(PendingCall& call) {
  const Tensor encoded = call.take();
  Decoder in(encoded, {});
  if constexpr (is_value<R>()) return read_value<Stored<R>>(in);
  throw Error(Code::internal, "this does not compile");
}

template <class R>
Async<R> result_of(PendingCall call) {
  if (!call.ready()) co_await call.wait();
  if constexpr (std::is_void_v<R>) {
    decode_result<R>(call);
  } else {
    co_return decode_result<R>(call);
  }
}

PendingCall call_on(const Device& device, CallPtr call, const CallOptions& options);

}  // namespace coterie::detail
