#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/client/arguments.hpp>
#include <coterie/client/handle.hpp>
#include <coterie/client/typed_call.hpp>
#include <coterie/cluster/device_name.hpp>
#include <coterie/rendezvous/resources.hpp>

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace coterie {

class Variable;

namespace detail {
struct DeviceState;
}

/// Where a device is.
struct Locality {
  /// The same for all devices of one machine; empty if its task was never reached.
  std::string host{};
  /// Whether that machine is the client's.
  bool same_host = false;
};

/// A place in a context where tensors live and ops run. If its task is replaced, it means the replacement. Cheap to
/// copy, and usable from any thread.
///
/// `put` and `run` never wait. A wrong call throws and harms nothing; what goes wrong later, a lost task included, is
/// found in the handles. Past the context's `Limits` they throw `resource_exhausted`.
class Device {
 public:
  Device() = default;

  /// Sends `tensor` here. The caller may change or drop its own copy at once.
  Handle put(Tensor tensor) const;

  /// Runs the op of that name here, even if its handle is dropped. The arguments are handles, tensors and ranges of
  /// them, which are its inputs; `attr(name, value)`; and `after(handle)`. An op with no output gives a handle to wait
  /// on. Throws `not_found` for an unknown op, and `invalid_argument` for a wrong number of inputs or outputs.
  template <class... Args>
  Handle run(detail::OpName op, Args&&... args) const {
    Handle output;
    detail::issue_op(*this, op, detail::gather(std::forward<Args>(args)...), std::span(&output, 1));
    return output;
  }
  /// `run` for an op with `N` outputs.
  template <std::size_t N, class... Args>
  std::array<Handle, N> run(detail::OpName op, Args&&... args) const {
    std::array<Handle, N> outputs;
    detail::issue_op(*this, op, detail::gather(std::forward<Args>(args)...), outputs);
    return outputs;
  }
  /// Like `run`, but gives one handle for each output that the op has, and at least one.
  template <class... Args>
  std::vector<Handle> run_all(detail::OpName op, Args&&... args) const {
    detail::Arguments arguments = detail::gather(std::forward<Args>(args)...);
    std::vector<Handle> outputs(count_outputs(op.text, arguments.inputs.size()));
    detail::issue_op(*this, op, std::move(arguments), outputs);
    return outputs;
  }

  /// Calls `procedure` here, and gives its result. Each argument converts to its parameter's type, and a `Handle` may
  /// stand for a `Tensor`, as a `std::vector` of them may for one of tensors.
  ///
  /// The call starts at once, and runs even if the `Async` is dropped; `Context::sync` then reports its error.
  /// Cancelling the wait cancels the call, and asks its kernel to stop. The wait throws what the kernel threw,
  /// `unavailable` if the task is lost, `not_found`, or `invalid_argument` with both signatures if they differ.
  template <class R, class... Parameters, class... Args>
  Async<R> call(const Procedure<R(Parameters...)>& procedure, const Args&... arguments) const {
    return call(CallOptions(), procedure, arguments...);
  }
  template <class R, class... Parameters, class... Args>
  Async<R> call(const CallOptions& options, const Procedure<R(Parameters...)>& procedure,
                const Args&... arguments) const {
    return detail::result_of<R>(detail::call_on(*this, detail::encode_call(procedure, arguments...), options));
  }

  /// This device, but its ops and calls run one at a time, in the order of their issue, as an actor's do. They share
  /// that order with all that use the same name and lifetime here: other such devices, the variable, and
  /// `drop_resource`. One that fails or is cancelled lets the next run. With `Lifetime::server`, the ordered ops and
  /// calls of other clients take turns with them too.
  Device ordered(const std::string& name, Lifetime lifetime = Lifetime::context) const;

  /// The variable of that name here, which is made from `initial` unless it exists: a client that comes back does not
  /// reset what the server has kept.
  Variable variable(std::string name, const Tensor& initial, Lifetime lifetime = Lifetime::context) const;
  /// Like the overload above, but `initial` is the result of an op.
  Variable variable(std::string name, const Handle& initial, Lifetime lifetime = Lifetime::context) const;
  /// A variable that exists already. If it does not, its ops give `not_found`.
  Variable variable(std::string name, Lifetime lifetime = Lifetime::context) const;

  /// The names of the resources and variables here, sorted.
  Async<std::vector<std::string>> resources(Lifetime lifetime) const;
  /// Drops the resources of that name, after the ops issued so far on such a variable. The handle gives `not_found` if
  /// there is none.
  Handle drop_resource(const std::string& name, Lifetime lifetime) const;

  /// Puts `tensor` in a mailbox of this device's server, and waits until there is room for it. Cancelling ends the
  /// wait but not the post, which still arrives if there is room before the context ends or the device's step is
  /// cancelled.
  Async<> post(std::string mailbox, Tensor tensor) const;
  /// Like `post`, but gives false, with nothing posted, if the mailbox is full.
  Async<bool> try_post(std::string mailbox, Tensor tensor) const;
  /// `post` and `try_post` for any value that `encode` takes. The receiver reads it with `Message::as`.
  template <detail::NoTensor T>
  Async<> post(std::string mailbox, const T& value) const {
    return post(std::move(mailbox), encode(value));
  }
  template <detail::NoTensor T>
  Async<bool> try_post(std::string mailbox, const T& value) const {
    return try_post(std::move(mailbox), encode(value));
  }

  /// The device's full name, as in `/job:worker/replica:0/task:1/device:CPU:0`.
  DeviceName name() const;
  /// The machine that its task reported when it joined. It does not wait.
  Locality locality() const;
  /// False once the context knows that its task is lost or removed, until an update replaces it.
  bool alive() const;

  explicit operator bool() const noexcept { return state_ != nullptr; }
  /// Whether both mean one device of one context.
  friend bool operator==(const Device& a, const Device& b) noexcept;

 private:
  friend struct detail::ClientAccess;

  std::size_t count_outputs(std::string_view op, std::size_t inputs) const;

  std::shared_ptr<const detail::DeviceState> state_;
};

}  // namespace coterie
