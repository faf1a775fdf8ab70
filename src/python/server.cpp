#include <algorithm>

#include "python/bindings.hpp"

namespace coterie::python {
namespace {

Operation start_server(nb::dict given, bool launched) {
  ServerOptions options = launched ? ServerOptions::from_environment() : ServerOptions();
  read_options(std::move(given), options);
  return Operation::of(Server::start(std::move(options)), own<Server>);
}

void bind_session(nb::module_& module) {
  using Steps = const Owned<StepSequence>&;
  nb::class_<Owned<StepSequence>>(module, "StepSequence")
      .def("refresh", [](Steps self) { return Operation(self->refresh()); })
      .def("catch_up", [](Steps self) { return Operation(self->catch_up()); })
      .def("next", [](Steps self) { return self->next(); })
      .def("retire", [](Steps self, StepId step) { self->retire(step); });

  using Self = const Owned<Session>&;
  nb::class_<Owned<Session>> type(module, "Session");
  bind_cluster_view(type);
  type.def("rank", [](Self self) { return self->rank(); })
      .def("size", [](Self self) { return self->size(); })
      .def("task", [](Self self, int rank) { return self->task(rank).str(); })
      .def("rank_of", [](Self self, const std::string& task) { return self->rank_of(task); })
      .def("tasks", [](Self self, std::string_view job) { return to_strings(self->tasks(job)); })
      .def("leader", [](Self self) { return self->leader().str(); })
      .def("cluster", [](Self self) { return self->cluster(); })
      .def("rendezvous",
           [](Self self, std::optional<StepId> step) {
             return own(step ? self->rendezvous(*step) : self->rendezvous());
           })
      .def("end_step", [](Self self, StepId step) { self->end_step(step); })
      .def("step_sequence", [](Self self, std::uint64_t key) { return own(self->step_sequence(key)); })
      .def("group",
           [](Self self, std::string name, const std::vector<std::string>& members, bool tree) {
             const GroupOptions options{tree ? ReduceOrder::tree : ReduceOrder::ranks};
             return Operation::of(self->group(std::move(name), to_names(members), options), own<Group>);
           })
      .def("regroup", [](Self self, std::string name, int min_size, double timeout) {
        return Operation::of(self->regroup(std::move(name), {min_size, Duration(timeout)}), own<Group>);
      });
}

int run_worker(std::vector<std::string> words, const Registry& ops) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  Registry own_ops = ops;
  const WithoutGil released;
  return worker_main(static_cast<int>(words.size()), arguments.data(), std::move(own_ops));
}

/// `LocalWorkers` blocks, and takes one thread at a time.
class SharedWorkers {
 public:
  SharedWorkers(int count, LocalWorkerOptions options) : workers_(count, std::move(options)) {}

  template <class F, class... Arguments>
  auto call(F method, Arguments... arguments) {
    const WithoutGil released;
    const std::lock_guard lock(mutex_);
    return std::invoke(method, workers_, arguments...);
  }

 private:
  std::mutex mutex_;
  LocalWorkers workers_;
};

std::shared_ptr<SharedWorkers> start_workers(int count, LocalWorkerOptions options) {
  const WithoutGil released;
  return std::make_shared<SharedWorkers>(count, std::move(options));
}

void bind_local_workers(nb::module_& module) {
  using Words = std::vector<std::string>;
  using Self = const Owned<std::shared_ptr<SharedWorkers>>&;
  nb::class_<Owned<std::shared_ptr<SharedWorkers>>>(module, "LocalWorkers")
      .def_static(
          "start",
          [](int count, Words program, Words flags, std::string job, double timeout) {
            return own(start_workers(count, {std::move(program), std::move(flags), std::move(job), Duration(timeout)}));
          })
      .def("cluster", [](Self self) { return (*self)->call(&LocalWorkers::cluster); })
      .def("add",
           [](Self self) {
             const auto [job, index, address] = (*self)->call(&LocalWorkers::add);
             return nb::make_tuple(job, index, address);
           })
      .def("restart", [](Self self, int index) { (*self)->call(&LocalWorkers::restart, index); })
      .def("stop", [](Self self, int index) { return (*self)->call(&LocalWorkers::stop, index); })
      .def("kill", [](Self self, int index) { return (*self)->call(&LocalWorkers::kill, index); })
      .def("process_id", [](Self self, int index) { return (*self)->call(&LocalWorkers::process_id, index); });
  module.def("worker_main", run_worker);
}

}  // namespace

void bind_server(nb::module_& module) {
  bind_session(module);
  bind_local_workers(module);
  using Self = const Owned<Server>&;
  nb::class_<Owned<Server>>(module, "Server")
      .def_static("start", start_server)
      .def("address", [](Self self) { return self->address(); })
      .def("bound_address", [](Self self) { return self->bound_address(); })
      .def("session", [](Self self) { return own(self->session()); })
      .def("stats", [](Self self) { return Operation::of(self->stats(), to_dict); })
      .def("mailbox",
           [](Self self, const std::string& name, std::optional<std::size_t> messages,
              std::optional<std::size_t> bytes) {
             const MailboxCapacity usual;
             const MailboxCapacity given{messages.value_or(usual.messages), bytes.value_or(usual.bytes)};
             return own(self->mailbox(name, messages || bytes ? std::optional(given) : std::nullopt));
           })
      .def("flush", [](Self self) { return Operation(self->flush()); })
      .def("drain", [](Self self, double grace) { return Operation(self->drain(Duration(grace))); })
      .def("stop", [](Self self) { return Operation(self->stop()); });
}

}  // namespace coterie::python
