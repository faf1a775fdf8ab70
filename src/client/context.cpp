#include <coterie/client/context.hpp>

#include <algorithm>

#include "client/driver.hpp"
#include "client/state.hpp"

namespace coterie {
namespace detail {

ContextState::ContextState(const asio::any_io_executor& executor, const ContextOptions& options)
    : strand(std::make_shared<Strand>(executor)),
      outbox(std::make_shared<Outbox>(strand, options.limits)),
      calls(std::make_shared<CallTable>(strand, outbox)),
      placement(options.placement),
      mode(options.mode),
      limits(options.limits),
      placement_log(options.log_placement ? options.log : nullptr) {}

ContextState::~ContextState() {
  strand->post([weak = driver] {
    if (const auto running = weak.lock()) running->close_unattended();
  });
}

namespace {

using State = std::shared_ptr<ContextState>;

const State& checked(const State& state) {
  if (!state) throw Error(Code::failed_precondition, "the context is empty: get one from Context::connect");
  return state;
}

const State& open(const State& state) {
  Outbox::Writer(*checked(state)->outbox).check_open();
  return state;
}

std::shared_ptr<Driver> running(const std::weak_ptr<Driver>& driver) {
  if (auto locked = driver.lock()) return locked;
  throw Error(Code::aborted, "the context was closed");
}

void check_options(const ContextOptions& options) {
  const auto require = [](bool holds, std::string_view rule) {
    if (!holds) throw Error(Code::invalid_argument, std::string(rule));
  };
  require(options.keep_alive >= Duration::zero(), "keep_alive must not be negative");
  require(options.peer_timeout >= Duration::zero(), "peer_timeout must not be negative");
  require(options.connect_timeout > Duration::zero(), "connect_timeout must be positive");
  const Limits& limits = options.limits;
  require(std::min({limits.throttle_ops, limits.throttle_bytes, limits.pending_ops, limits.pending_bytes,
                    limits.channel_bytes, limits.peer_bytes, limits.peer_channels, limits.function_values,
                    limits.function_nesting}) > 0,
          "every limit must be positive");
}

/// `begin` makes the driver's first change.
Async<> connect_on_strand(State state, ContextOptions options, std::function<Async<>(std::shared_ptr<Driver>)> begin) {
  const std::shared_ptr<Driver> driver = Driver::start(state->strand, state->outbox, state->calls, std::move(options));
  state->driver = driver;
  state->channels = driver->session().channels();
  state->store = driver->session().store();
  state->host = Network::of(state->strand->executor())->host();
  co_await begin(driver);
}

Async<Context> open_context(ContextOptions options, std::function<Async<>(std::shared_ptr<Driver>)> begin) {
  check_options(options);
  const auto state = std::make_shared<ContextState>(co_await asio::this_coro::executor, options);
  std::function<Async<>()> make = [state = state, options = std::move(options), begin = std::move(begin)]() mutable {
    return connect_on_strand(std::move(state), std::move(options), std::move(begin));
  };
  co_await state->strand->run(std::move(make));
  co_return ClientAccess::make<Context>(state);
}

Async<> add_at(std::shared_ptr<Driver> driver, std::string job, int index, std::string address) {
  co_await Driver::add(std::move(driver), std::move(job), index, std::move(address));
}

/// Awaits the driver's coroutine `call(driver, arguments...)`.
template <class T, class Call, class... Args>
Async<T> run_on_driver(State state, Call call, Args... arguments) {
  std::function<Async<T>()> make = [weak = open(state)->driver, call, arguments...] {
    return call(running(weak), arguments...);
  };
  co_return co_await state->strand->run(std::move(make));
}

Async<> close_if_running(std::weak_ptr<Driver> weak) {
  if (const auto driver = weak.lock()) co_await Driver::close(driver);
}

Async<> close_context(State state) {
  std::function<Async<>()> make = [weak = checked(state)->driver] { return close_if_running(weak); };
  if (!state->closed) co_await state->strand->run(std::move(make));
  state->closed = true;
}

Async<> throttle_on(State state) { co_await checked(state)->outbox->throttle(); }

Device device_at(const State& state, const ClusterSnapshot& snapshot, Place place) {
  const DeviceName name = snapshot.view->name_of(place);
  return ClientAccess::make<Device>(std::make_shared<const DeviceState>(
      DeviceState{state, snapshot.slots.at(place.member), place.device, name, name.type() == "CPU"}));
}

}  // namespace

std::shared_ptr<CallPort> call_port_of(const State& state) { return {state, open(state)->calls.get()}; }

}  // namespace detail

Async<Context> Context::connect(ClusterSpec cluster, ContextOptions options) {
  return detail::open_context(std::move(options),
                              [cluster = std::move(cluster)](std::shared_ptr<detail::Driver> driver) {
                                return detail::Driver::update(std::move(driver), cluster, true);
                              });
}

Async<Context> Context::follow(std::string head, ContextOptions options) {
  return detail::open_context(std::move(options), [head = std::move(head)](std::shared_ptr<detail::Driver> driver) {
    return detail::Driver::follow(std::move(driver), head);
  });
}

Device Context::device(const DeviceName& name) const {
  const auto snapshot = detail::open(state_)->outbox->snapshot();
  return detail::device_at(state_, *snapshot, snapshot->view->resolve(name));
}

std::vector<Device> Context::devices(const DeviceName& pattern) const {
  const auto snapshot = detail::open(state_)->outbox->snapshot();
  std::vector<Device> devices;
  for (const detail::View::Member& member : snapshot->view->members) {
    if (member.id == detail::client_member && !pattern.job()) continue;
    for (std::uint16_t index = 0; index == 0 || index < member.devices + member.device_types.size(); ++index) {
      if (pattern.matches(member.name_of(index))) {
        devices.push_back(detail::device_at(state_, *snapshot, {member.id, index}));
      }
    }
  }
  std::ranges::sort(devices, {},
                    [](const Device& device) -> const DeviceName& { return detail::state_of(device)->name; });
  return devices;
}

Device Context::local() const { return detail::device_at(state_, *detail::open(state_)->outbox->snapshot(), {}); }

std::vector<DeviceName> Context::tasks(std::string_view job) const {
  const ClusterSpec spec = cluster();
  std::vector<DeviceName> names;
  for (const ClusterSpec::Task& task : job.empty() ? spec.tasks() : spec.tasks(job)) names.push_back(task.name());
  return names;
}

ClusterSpec Context::cluster() const { return detail::checked(state_)->outbox->snapshot()->cluster; }

std::uint64_t Context::view_id() const { return detail::checked(state_)->outbox->snapshot()->view->updates; }

Rendezvous Context::rendezvous() const { return {detail::checked(state_)->channels, 0, 0}; }

Store Context::store() const { return Store({state_, detail::checked(state_)->store.get()}); }

Step Context::step() const {
  Step step;
  step.state_ = std::make_shared<detail::StepState>(detail::open(state_));
  step.counted_ = true;
  return step;
}

Function Context::record(std::string name, std::size_t inputs,
                         const std::function<std::vector<Handle>(std::span<Handle>)>& body) const {
  return detail::trace_function(detail::open(state_), std::move(name), inputs, body);
}

Async<> Context::sync() const { return detail::run_on_driver<void>(state_, &detail::Driver::sync); }

Async<> Context::throttle() const { return detail::throttle_on(state_); }

Async<Stats> Context::stats(DeviceName task) const {
  return detail::run_on_driver<Stats>(state_, &detail::Driver::stats, std::move(task));
}

Async<TaskStatus> Context::status() const { return detail::run_on_driver<TaskStatus>(state_, &detail::Driver::status); }

Async<> Context::start_tracing(TracingOptions options) const {
  return detail::run_on_driver<void>(state_, &detail::Driver::switch_tracing, std::optional(options));
}

Async<> Context::stop_tracing() const {
  return detail::run_on_driver<void>(state_, &detail::Driver::switch_tracing, std::optional<TracingOptions>());
}

Async<Timeline> Context::collect_trace(std::optional<StepId> step) const {
  return detail::run_on_driver<Timeline>(state_, &detail::Driver::collect_trace, step);
}

Async<> Context::update(ClusterSpec cluster) const {
  return detail::run_on_driver<void>(state_, &detail::Driver::update, std::move(cluster), false);
}

Async<> Context::add(std::string job, int index, std::string address) const {
  return detail::run_on_driver<void>(state_, &detail::add_at, std::move(job), index, std::move(address));
}

Async<DeviceName> Context::add(std::string job, std::string address) const {
  return detail::run_on_driver<DeviceName>(state_, &detail::Driver::add, std::move(job), std::optional<int>(),
                                           std::move(address));
}

Async<> Context::remove(DeviceName task) const {
  return detail::run_on_driver<void>(state_, &detail::Driver::remove, std::move(task));
}

Async<Event> Context::next_event() const { return detail::run_on_driver<Event>(state_, &detail::Driver::next_event); }

Async<> Context::close() const { return detail::close_context(state_); }

}  // namespace coterie
