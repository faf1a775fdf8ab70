// The caller's side of procedures. A call has no coroutine of its own unless a thread waits for it, and those that end
// together share one job of Python's.

#include "python/bindings.hpp"

namespace coterie::python {
namespace {

/// Tells Python of one call's end: the threads that wait for it or, if none does, its callback.
class Ending {
 public:
  explicit Ending(nb::object callback) : callback_(share(std::move(callback))) {}

  void announce() {
    const std::lock_guard lock(mutex_);
    ended_ = true;
    bool heard = false;
    for (const detail::Promise<>& waiter : waiters_) heard = waiter.set() || heard;
    if (heard) return;
    process_.ended_calls.push(0, 1,
                              [callback = std::move(callback_)] { return nb::make_tuple(nb::handle(callback.get())); });
  }

  static Async<> wait(std::shared_ptr<Ending> self) {
    const detail::Future<> ended;
    {
      const std::lock_guard lock(self->mutex_);
      if (self->ended_) co_return;
      std::erase_if(self->waiters_, [](const detail::Promise<>& waiter) { return !waiter.wanted(); });
      self->waiters_.push_back(ended.promise());
    }
    co_await ended.get();
  }

  /// Once it says so, the caller settles the future, which the callback then need not keep alive.
  bool has_ended() {
    SharedObject unused;
    const std::lock_guard lock(mutex_);
    if (ended_) unused.swap(callback_);
    return ended_;
  }

 private:
  Process& process_ = Process::current();
  SharedObject callback_;
  std::mutex mutex_;
  std::vector<detail::Promise<>> waiters_;
  bool ended_ = false;
};

struct StartedCall {
  mutable detail::PendingCall pending;
  /// Kept for a second `take`, after the first was interrupted.
  mutable nb::object opened{};
  std::shared_ptr<Ending> ending;
};

using HandleRefs = std::vector<const Owned<Handle>*>;

detail::PendingCall issue(const Pool& pool, detail::CallPtr call, const CallOptions& options) {
  return pool.submit_encoded(std::move(call), options);
}

detail::PendingCall issue(const Device& device, detail::CallPtr call, const CallOptions& options) {
  return detail::call_on(device, std::move(call), options);
}

/// Sets `future._core`, before any other thread can call `future._settle`.
template <class Place>
void start_call(const Owned<Place>& place, std::string_view procedure, const std::string& signature,
                const View& arguments, const HandleRefs& operands, double timeout, nb::handle future) {
  std::vector<Handle> handles;
  handles.reserve(operands.size());
  for (const Owned<Handle>* handle : operands) handles.push_back(**handle);
  detail::CallPtr call =
      detail::make_call(procedure, lasting_signature(signature), arguments.encoded, std::move(handles));
  auto ending = std::make_shared<Ending>(future.attr("_settle"));
  call->extras().on_end = [ending] { ending->announce(); };
  future.attr("_core") = own(StartedCall{issue(*place, std::move(call), {Duration(timeout)}), {}, std::move(ending)});
}

Owned<Pool> make_pool(const Owned<Context>& context, const std::string& tasks, int retries, std::size_t in_flight,
                      double worker_timeout, bool reconnect) {
  return context->pool(tasks.empty() ? DeviceName() : DeviceName(tasks),
                       {retries, in_flight, Duration(worker_timeout), reconnect});
}

}  // namespace

void bind_calls(nb::module_& module) {
  using CallRef = const Owned<StartedCall>&;
  nb::class_<Owned<StartedCall>>(module, "StartedCall")
      .def("wait", [](CallRef self) { return Operation(Ending::wait(self->ending)); })
      .def("has_ended", [](CallRef self) { return self->ending->has_ended(); })
      .def("take",
           [](CallRef self) {
             if (!self->opened) self->opened = open_value(self->pending.take());
             return self->opened;
           })
      .def("cancel", [](CallRef self) { self->pending.cancel(); });

  using PoolRef = const Owned<Pool>&;
  nb::class_<Owned<Pool>>(module, "Pool")
      .def_static("of", make_pool)
      .def("throttle", [](PoolRef self, std::size_t unfinished) { return Operation(self->throttle(unfinished)); })
      .def("stats", [](PoolRef self) {
        const auto [submitted, succeeded, failed, retried, workers] = self->stats();
        return nb::make_tuple(submitted, succeeded, failed, retried, workers);
      });

  module.def("start_call", start_call<Pool>);
  module.def("start_call", start_call<Device>);
  module.attr("pickle_procedure") = detail::pickle_procedure;
}

}  // namespace coterie::python
