#include "kernel/builtin.hpp"

#include <mutex>

#include <fmt/format.h>

#include "base/checked_mutex.hpp"
#include "rendezvous/mailboxes.hpp"

namespace coterie::detail::builtin {
namespace {

/// A variable's value is replaced, never written to, so a value once read never changes.
class VariableValue {
 public:
  explicit VariableValue(Tensor initial) : value_(std::move(initial)) {}

  Tensor read() const {
    const std::lock_guard lock(mutex_);
    return value_;
  }
  /// With `expected`, replaces the value only if it is still that one, since contexts share a server's variables.
  bool replace(Tensor value, const Tensor* expected = nullptr) {
    const std::lock_guard lock(mutex_);
    if (expected != nullptr && (!TensorAccess::share_bytes(*expected, value_) || expected->shape() != value_.shape())) {
      return false;
    }
    std::swap(value_, value);
    return true;
  }

 private:
  mutable CheckedMutex mutex_;
  Tensor value_;
};

std::string name_of(const Call& call) { return call.attr<std::string>("name"); }

Lifetime lifetime_of(const Call& call) {
  const auto number = call.attr<std::uint8_t>("lifetime");
  if (number > static_cast<std::uint8_t>(Lifetime::server)) throw Error(Code::invalid_argument, "an unknown lifetime");
  return Lifetime{number};
}

std::shared_ptr<VariableValue> variable_of(const Call& call) {
  const std::string name = name_of(call);
  const Lifetime lifetime = lifetime_of(call);
  if (auto variable =
          CallAccess::resources(call, lifetime).find({CallAccess::device(call), name, typeid(VariableValue)})) {
    return std::static_pointer_cast<VariableValue>(variable);
  }
  throw Error(Code::not_found,
              fmt::format("{} has no variable '{}' of {} lifetime", call.device(), name, to_string(lifetime)));
}

void check_dtype(const Call& call, const Tensor& present, const Tensor& given) {
  if (present.dtype() == given.dtype()) return;
  throw Error(Code::invalid_argument, fmt::format("variable '{}' holds {}, but was given {}", name_of(call),
                                                  to_string(present.dtype()), to_string(given.dtype())));
}

void create(Call& call, Tensor initial) {
  check_dtype(
      call,
      call.resource<VariableValue>(name_of(call), lifetime_of(call), [&] { return VariableValue(initial); })->read(),
      initial);
}

Tensor read(Call& call) { return variable_of(call)->read(); }

void assign(Call& call, Tensor value) {
  const std::shared_ptr<VariableValue> variable = variable_of(call);
  check_dtype(call, variable->read(), value);
  variable->replace(std::move(value));
}

void accumulate(const Op& add, Call& call, const Tensor& delta) {
  const std::shared_ptr<VariableValue> variable = variable_of(call);
  for (bool replaced = false; !replaced;) {
    const Tensor before = variable->read();
    check_dtype(call, before, delta);
    std::array terms{before, delta};
    Tensor sum;
    add.kernel(call, terms, std::span(&sum, 1));
    if (sum.shape() != before.shape()) {
      throw Error(Code::invalid_argument,
                  fmt::format("variable '{}' has shape {}, to which {} cannot be added", name_of(call),
                              to_string(before.shape()), to_string(delta.shape())));
    }
    replaced = variable->replace(std::move(sum), &before);
  }
}

bool accumulation_is_small(const Call& call, std::span<const Tensor> inputs) {
  constexpr std::size_t small = 4096;
  const std::size_t present = variable_of(call)->read().size();
  return present <= small && inputs[0].size() <= small && (present == inputs[0].size() || inputs[0].size() == 1);
}

Tensor list(Call& call) {
  std::string packed;
  for (const std::string& name : CallAccess::resources(call, lifetime_of(call)).names(CallAccess::device(call))) {
    const std::uint64_t length = name.size();
    packed.append(reinterpret_cast<const char*>(&length), sizeof length).append(name);
  }
  return Tensor::from_bytes(DType::u8, {packed.size()}, std::as_bytes(std::span(packed)));
}

void drop(Call& call) {
  if (!call.drop_resource(name_of(call), lifetime_of(call)))
    CallAccess::refuse_missing(call, name_of(call), lifetime_of(call));
}

Message from_client(Tensor tensor) {
  return {DeviceName::of_task("client", 0).with_device("CPU", 0), std::move(tensor)};
}

Async<> post_waiting(Call& call, Tensor tensor) {
  return CallAccess::mailboxes(call).post(name_of(call), from_client(std::move(tensor)));
}

Tensor post_if_room(Call& call, Tensor tensor) {
  return Tensor::scalar(CallAccess::mailboxes(call).try_post(name_of(call), from_client(std::move(tensor))));
}

}  // namespace

void add_to(Registry& registry, const Op* device_add) {
  const auto define = [&](std::string_view name, auto kernel, Op::IsSmall is_small) {
    Op op = make_op(std::string(name), std::move(kernel));
    op.is_small = is_small;
    RegistryAccess::insert(registry, std::move(op));
  };
  const Op add = device_add != nullptr ? *device_add : *RegistryAccess::find(Registry::standard(), "Add");
  define(create_variable, create, Op::always);
  define(read_variable, read, Op::always);
  define(assign_variable, assign, Op::always);
  define(
      add_to_variable, [add](Call& call, const Tensor& delta) { accumulate(add, call, delta); },
      device_add != nullptr ? nullptr : accumulation_is_small);
  define(list_resources, list, Op::always);
  define(drop_resource, drop, nullptr);  // it runs users' destructors
  define(post, post_waiting, Op::always);
  define(try_post, post_if_room, Op::always);
  define(join, [] {}, Op::always);
}

}  // namespace coterie::detail::builtin
