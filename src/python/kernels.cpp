// Ops and procedures that are written in Python. Each is a coroutine on the loop that queues a job for Python's
// threads.

#include <algorithm>

#include "python/bindings.hpp"

namespace coterie::python {
namespace {

/// One run of a kernel, as Python holds it. The op lasts, and keeps `call` and `outputs` valid, until `end`.
class KernelRun {
 public:
  KernelRun(const Call& call, std::span<Tensor> outputs, Callback<> done)
      : call_(&call), outputs_(outputs), done_(std::move(done)) {}

  const Call& call() const {
    if (call_ == nullptr) throw Error(Code::failed_precondition, "the kernel that was given this call has ended");
    return *call_;
  }

  void finish(const std::vector<View>& results) {
    std::ignore = call();
    if (results.size() != outputs_.size()) throw nb::value_error("the op has another number of outputs");
    std::ranges::transform(results, outputs_.begin(), &View::tensor);
    end()();
  }

  void fail(const Error& error) { end().fail(error); }

 private:
  const Callback<>& end() {
    call_ = nullptr;
    return done_;
  }

  const Call* call_;
  std::span<Tensor> outputs_;
  Callback<> done_;
};

using RunRef = const Owned<std::shared_ptr<KernelRun>>&;

nb::dict attributes_of(const Call& call) {
  nb::dict attributes;
  for (const Attribute& attribute : detail::CallAccess::invocation(call).attributes) {
    attributes[attribute.name.c_str()] = std::visit(
        []<class T>(const T& value) {
          if constexpr (std::is_same_v<T, DType>) {
            return nb::cast(to_string(value));
          } else {
            return nb::cast(value);
          }
        },
        attribute.value);
  }
  return attributes;
}

struct PythonKernel {
  static Async<> no_wait() { co_return; }

  /// The wait cannot be cancelled, as a C++ kernel's run on a thread cannot: the function sees `stop_requested`.
  Async<> operator()(Call& call, std::span<Tensor> inputs, std::span<Tensor> outputs) const {
    return finally(no_wait(), from_callback([this, &call, inputs, outputs](const Callback<>& done) {
                     JobQueue::Job job = [this, &call, inputs, outputs, done] {
                       return begin(call, inputs, outputs, done);
                     };
                     if (detail::CallAccess::invocation(call).call == nullptr)
                       return Process::current().kernels.push(std::move(job));
                     const detail::Threads* threads = detail::CallAccess::device_context(call).threads.get();
                     Process::current().procedures.push(reinterpret_cast<std::uintptr_t>(threads), threads->count(),
                                                        std::move(job));
                   }));
  }

  nb::object begin(const Call& call, std::span<Tensor> inputs, std::span<Tensor> outputs,
                   const Callback<>& done) const {
    try {
      detail::CallState* procedure = detail::CallAccess::invocation(call).call;
      if (call.stop_requested() || (procedure != nullptr && !procedure->try_start()))
        throw Error(Code::cancelled, "the op was cancelled");
      auto run = own(std::make_shared<KernelRun>(call, outputs, done));
      if (procedure != nullptr)
        return nb::make_tuple(nb::handle(function.get()), std::move(run),
                              open_value(std::move(inputs[0]), inputs.subspan(1)));
      nb::list arrays;
      for (Tensor& input : inputs) arrays.append(to_read_only_array(std::move(input)));
      return nb::make_tuple(nb::handle(function.get()), std::move(run), arrays, attributes_of(call));
    } catch (const std::exception&) {
      done.fail(detail::to_error(std::current_exception()));
      return {};
    }
  }

  SharedObject function;
};

void add_python(Registry& registry, detail::Op op, nb::object function) {
  Registry().add(op.name, [] {});  // to check the name
  op.is_small = detail::Op::always;
  op.coroutine =
      std::make_shared<detail::CoroutineKernel>(detail::CoroutineKernel{PythonKernel{share(std::move(function))}});
  detail::RegistryAccess::insert(registry, std::move(op));
}

void add_op(Registry& registry, std::string name, std::uint16_t least, std::optional<std::uint16_t> most,
            std::uint16_t outputs, nb::object function) {
  add_python(registry,
             {.name = std::move(name),
              .min_inputs = least,
              .max_inputs = most.value_or(detail::Op::any_number),
              .outputs = outputs},
             std::move(function));
}

void add_procedure(Registry& registry, std::string name, std::string signature, nb::object function) {
  add_python(registry,
             {.name = std::move(name),
              .min_inputs = 1,
              .max_inputs = detail::Op::any_number,
              .signature = std::move(signature),
              .starts_itself = true},
             std::move(function));
}

/// Stores `value` unless there is one, and gives the one that is stored.
nb::object keep_resource(const Call& call, const std::string& name, Lifetime lifetime, nb::object value) {
  const SharedObject offered = share(std::move(value));
  return nb::borrow(
      call.resource<SharedObject>(name, lifetime, [&] { return std::make_shared<SharedObject>(offered); })->get());
}

}  // namespace

void bind_kernels(nb::module_& module) {
  nb::class_<Registry>(module, "Registry")
      .def(nb::init<>())
      .def_static("standard", &Registry::standard)
      .def("add", add_op)
      .def("add_procedure", add_procedure)
      .def("copy", [](const Registry& self) { return self; })
      .def("add_file_ops", [](Registry& self, const std::string& folder) { add_file_ops(self, folder); })
      .def("names", &Registry::names);

  using Text = const std::string&;
  nb::class_<Owned<std::shared_ptr<KernelRun>>>(module, "KernelRun")
      .def("finish", [](RunRef self, const std::vector<View>& results) { (*self)->finish(results); })
      .def("fail", [](RunRef self, std::uint8_t code, Text message, Text task,
                      Text op) { (*self)->fail(Error(Code{code}, message, task, op)); })
      .def("device", [](RunRef self) { return (*self)->call().device(); })
      .def("step_id", [](RunRef self) { return (*self)->call().step_id(); })
      .def("id", [](RunRef self) { return (*self)->call().id(); })
      .def("attempt", [](RunRef self) { return (*self)->call().attempt(); })
      .def("time_left",
           [](RunRef self) {
             const std::optional<Duration> left = (*self)->call().time_left();
             return left ? std::optional(left->count()) : std::nullopt;
           })
      .def("store", [](RunRef self) { return own((*self)->call().store()); })
      .def("resource",
           [](RunRef self, Text name, Lifetime lifetime, nb::object value) {
             return keep_resource((*self)->call(), name, lifetime, std::move(value));
           })
      .def("stop_requested", [](RunRef self) { return (*self)->call().stop_requested(); })
      .def("rendezvous", [](RunRef self) { return own((*self)->call().rendezvous()); })
      .def("mailbox", [](RunRef self, Text name) { return own((*self)->call().mailbox(name)); })
      .def("group", [](RunRef self, Text name, const std::vector<std::string>& members) {
        return Operation::of((*self)->call().group(name, to_names(members)), own<Group>);
      });
}

}  // namespace coterie::python
