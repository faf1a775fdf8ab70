#include <array>

#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>

#include "python/bindings.hpp"

namespace coterie::python {
namespace {

using HandleRef = const Owned<Handle>&;
using DeviceRef = const Owned<Device>&;
using StepRef = const Owned<Step>&;
using HandleList = std::vector<const Owned<Handle>*>;
/// `AttributeValue` without `DType`, for which a dtype's name serves.
using PlainValue = std::variant<bool, std::int64_t, std::uint64_t, double, std::string, std::vector<std::int64_t>,
                                std::vector<double>>;

template <class T = Handle>
std::vector<T> unwrap(const HandleList& handles) {
  std::vector<T> plain;
  plain.reserve(handles.size());
  for (const Owned<Handle>* handle : handles) plain.push_back(T{**handle});
  return plain;
}

std::vector<Owned<Handle>> run_op(DeviceRef self, std::string_view op, const HandleList& inputs,
                                  const HandleList& after,
                                  const std::vector<std::pair<std::string, PlainValue>>& given) {
  std::vector<Attribute> attributes;
  attributes.reserve(given.size());
  for (const auto& [name, value] : given)
    attributes.push_back({name, std::visit([](const auto& plain) { return AttributeValue(plain); }, value)});
  return own_all(self->run_all({op, {}}, unwrap(inputs), unwrap<After>(after), attributes));
}

std::vector<Handle> call_traced(nb::handle body, std::vector<Handle> parameters) {
  const nb::object results = body(own_all(std::move(parameters)));
  return unwrap(nb::cast<HandleList>(results));
}

/// `Context::trace` counts the parameters of its body when it is compiled, so each count has a body of its own.
template <class... Parameters>
Function trace(const Context& context, const std::string& name, std::size_t inputs, nb::handle body) {
  if (inputs == sizeof...(Parameters))
    return context.trace(name, [body](const Parameters&... handles) { return call_traced(body, {handles...}); });
  if constexpr (sizeof...(Parameters) < detail::most_parameters)
    return trace<Parameters..., Handle>(context, name, inputs, body);
  throw Error(Code::invalid_argument, "a traced function takes up to 16 handles");
}

void bind_device(nb::module_& module) {
  nb::enum_<Lifetime>(module, "Lifetime")
      .value("step", Lifetime::step)
      .value("context", Lifetime::context)
      .value("server", Lifetime::server);

  nb::class_<Owned<Handle>>(module, "Handle")
      .def("fetch", [](HandleRef self) { return Operation::of(self->fetch(), to_array); })
      .def("ready", [](HandleRef self) { return Operation(self->ready()); })
      .def("dtype",
           [](HandleRef self) {
             return Operation::of(self->dtype(), [](DType dtype) {
               return nb::object(to_array(Tensor::empty(dtype, {0})).attr("dtype"));
             });
           })
      .def("shape",
           [](HandleRef self) {
             return Operation::of(self->shape(), [](const Shape& shape) {
               return nb::tuple(nb::cast(std::vector(shape.begin(), shape.end())));
             });
           })
      .def("to", [](HandleRef self, DeviceRef device) { return own(self->to(*device)); })
      .def("device", [](HandleRef self) { return own(self->device()); });

  using Cell = const Owned<Variable>&;
  nb::class_<Owned<Variable>>(module, "Variable")
      .def("read", [](Cell self) { return own(self->read()); })
      .def("assign", [](Cell self, HandleRef value) { return own(self->assign(*value)); })
      .def("add", [](Cell self, HandleRef delta) { return own(self->add(*delta)); })
      .def("gather", [](Cell self, HandleRef indices) { return own(self->gather({*indices, {}})); })
      .def("scatter_add", [](Cell self, HandleRef indices,
                             HandleRef updates) { return own(self->scatter_add({*indices, {}}, *updates)); })
      .def("assign_slice", [](Cell self, const std::vector<std::int64_t>& begin, HandleRef value) {
        return own(self->assign_slice(begin, {*value, {}}));
      });

  using Text = const std::string&;
  nb::class_<Owned<Device>>(module, "Device")
      .def("put", [](DeviceRef self, const View& data) { return own(self->put(data.tensor())); })
      .def("ordered", [](DeviceRef self, Text name, Lifetime lifetime) { return own(self->ordered(name, lifetime)); })
      .def("run", run_op)
      .def(
          "variable",
          [](DeviceRef self, Text name, const Owned<Handle>* initial, Lifetime lifetime) {
            return own(initial != nullptr ? self->variable(name, **initial, lifetime) : self->variable(name, lifetime));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("resources",
           [](DeviceRef self, Lifetime lifetime) {
             return Operation::of(self->resources(lifetime), [](std::vector<std::string> names) { return names; });
           })
      .def("drop_resource",
           [](DeviceRef self, Text name, Lifetime lifetime) { return own(self->drop_resource(name, lifetime)); })
      .def("post",
           [](DeviceRef self, Text mailbox, const View& data) { return Operation(self->post(mailbox, data.tensor())); })
      .def("try_post",
           [](DeviceRef self, Text mailbox, const View& data) {
             return Operation::of(self->try_post(mailbox, data.tensor()), std::identity());
           })
      .def("name", [](DeviceRef self) { return self->name().str(); })
      .def("alive", [](DeviceRef self) { return self->alive(); })
      .def("equals", [](DeviceRef self, DeviceRef other) { return *self == *other; });
}

void bind_step_and_function(nb::module_& module) {
  nb::class_<Owned<Step>>(module, "Step")
      .def("id", [](StepRef self) { return self->id(); })
      .def("device", [](StepRef self, DeviceRef device) { return own(self->device(*device)); })
      .def("rendezvous", [](StepRef self) { return own(self->rendezvous()); })
      .def("cancel", [](StepRef self) { self->cancel(); })
      .def("end", [](StepRef self) { return Operation(self->end()); });

  using Traced = const Owned<Function>&;
  nb::class_<Owned<Function>>(module, "Function")
      .def("call", [](Traced self, const HandleList& inputs) { return own_all(self->call_all(unwrap(inputs))); })
      .def("in_step", [](Traced self, StepRef step) { return own(self->in(*step)); });
}

Operation connect(ClusterSpec cluster, nb::dict given) {
  ContextOptions options;
  read_options(std::move(given), options);
  return Operation::of(Context::connect(std::move(cluster), std::move(options)), own<Context>);
}

Operation follow(std::string head, nb::dict given) {
  ContextOptions options;
  read_options(std::move(given), options);
  return Operation::of(Context::follow(std::move(head), std::move(options)), own<Context>);
}

Operation add_task(const Owned<Context>& self, const std::string& job, std::optional<int> index,
                   const std::string& address) {
  if (!index) return Operation::of(self->add(job, address), [](const DeviceName& task) { return task.str(); });
  return Operation(self->add(job, *index, address), {},
                   [task = DeviceName::of_task(job, *index)] { return nb::cast(task.str()); });
}

}  // namespace

void bind_client(nb::module_& module) {
  bind_device(module);
  bind_step_and_function(module);
  using Self = const Owned<Context>&;
  using Text = const std::string&;
  nb::class_<Owned<Context>> type(module, "Context");
  bind_cluster_view(type);
  type.def_static("connect", connect)
      .def_static("follow", follow)
      .def("add", add_task)
      .def("remove", [](Self self, Text task) { return Operation(self->remove(task)); })
      .def("device", [](Self self, Text name) { return own(self->device(name)); })
      .def("devices",
           [](Self self, Text pattern) {
             return own_all(self->devices(pattern.empty() ? DeviceName() : DeviceName(pattern)));
           })
      .def("local", [](Self self) { return own(self->local()); })
      .def("tasks", [](Self self, std::string_view job) { return to_strings(self->tasks(job)); })
      .def("cluster", [](Self self) { return self->cluster(); })
      .def("rendezvous", [](Self self) { return own(self->rendezvous()); })
      .def("step", [](Self self) { return own(self->step()); })
      .def("trace", [](Self self, Text name, std::size_t inputs,
                       nb::handle body) { return own(trace<>(*self, name, inputs, body)); })
      .def("save", [](Self self, Text path) { return Operation(self->save(path)); })
      .def("restore", [](Self self, Text path) { return Operation(self->restore(path)); })
      .def("sync", [](Self self) { return Operation(self->sync()); })
      .def("throttle", [](Self self) { return Operation(self->throttle()); })
      .def("stats", [](Self self, Text task) { return Operation::of(self->stats(task), to_dict); })
      .def("update", [](Self self, const ClusterSpec& cluster) { return Operation(self->update(cluster)); })
      .def("close", [](Self self) { return Operation(self->close()); });
}

}  // namespace coterie::python
