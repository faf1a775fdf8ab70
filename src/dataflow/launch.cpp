#include "dataflow/launch.hpp"

#include <coterie/kernel/signature.hpp>

#include "base/compute_strand.hpp"

namespace coterie::detail {
namespace {

Error job_was_dropped() { return {Code::cancelled, "the scheduler dropped the kernel's job without running it"}; }

/// Ensures that a launch ends exactly once, even if it is destroyed before or while it runs.
class Run {
 public:
  explicit Run(Launch launch) : launch_(std::move(launch)), outputs_(launch_.op->outputs) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() {
    if (launch_.done) end(job_was_dropped());
  }

  const Op& op() const noexcept { return *launch_.op; }
  const DeviceContext& device_context() const noexcept { return *launch_.device_context; }

  /// Throws if the result is no longer wanted.
  Invocation begin() {
    const Invocation invocation{launch_.inputs, outputs_,        launch_.attributes.list, launch_.step.get(),
                                &op().name,     launch_.updates, launch_.call.get()};
    if (Call(device_context(), invocation).stop_requested() ||
        (launch_.call && !op().starts_itself && !launch_.call->try_start()))
      throw Error(Code::cancelled, "the op was cancelled");
    if (launch_.stopwatch) launch_.stopwatch->start = launch_.stopwatch->read();
    return invocation;
  }

  void end(std::optional<Error> error) {
    if (launch_.stopwatch) launch_.stopwatch->end = launch_.stopwatch->read();
    if (CallState* call = launch_.call.get(); call != nullptr && call->stage == CallState::Stage::running)
      call->nanoseconds_run = std::chrono::nanoseconds(call->clock->now() - call->started).count();
    // Drop the launch before `done`: the host may keep a job for long, and the inputs must be freed by then.
    const Launch::Done done = std::exchange(launch_, {}).done;
    done(std::move(outputs_), std::move(error));
  }

 private:
  Launch launch_;
  std::vector<Tensor> outputs_;
};

class KernelWork final : public Work {
 public:
  explicit KernelWork(Launch launch) : run_(std::move(launch)) {}

 private:
  void run() noexcept override {
    std::optional<Error> error;
    try {
      invoke(run_.op(), run_.device_context(), run_.begin());
    } catch (...) {
      error = to_error(std::current_exception());
    }
    run_.end(std::move(error));
  }

  Run run_;
};

Async<> run_coroutine(std::unique_ptr<Run> run) {
  std::optional<Error> error;
  try {
    const Invocation invocation = run->begin();
    check_attributes(run->op(), invocation.attributes);
    Call call(run->device_context(), invocation);
    co_await run->op().coroutine->run(call, invocation.inputs, invocation.outputs);
    check_outputs(invocation.outputs);
  } catch (...) {
    error = to_error(std::current_exception());
  }
  run->end(std::move(error));
}

JobLabelPtr label_of(const Launch& launch) {
  return label_for(*launch.device_context, &launch.op->name, launch.step.get());
}

void submit(Threads& threads, Job job, bool brief = false) noexcept {
  try {
    threads.submit(std::move(job), brief);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the job was dropped unrun, which has failed its op.
  }
}

ComputeStrand compute_strand_for(const std::shared_ptr<Strand>& strand, Launch& launch) {
  // A dropped job may leave the coroutine waiting for a child for ever, so the `ComputeStrand` calls `done` too. Only
  // the first call counts.
  launch.done = [done = std::move(launch.done), ended = std::make_shared<std::atomic<bool>>()](
                    std::vector<Tensor> outputs, std::optional<Error> error) {
    if (!ended->exchange(true)) done(std::move(outputs), std::move(error));
  };
  const std::shared_ptr<Threads> threads = launch.device_context->threads;
  Compute submit_job = [threads](Job job) { submit(*threads, std::move(job)); };
  if (threads->hosted()) {
    // A coroutine is woken under locks, and a host may run a job on the spot, so the host is called from the strand.
    submit_job = [strand, threads](Job job) {
      strand->post([threads, job = std::move(job)] { submit(*threads, job); });
    };
  }
  return {asio::query(strand->executor(), asio::execution::context), std::move(submit_job),
          [done = launch.done] { done({}, job_was_dropped()); }, label_of(launch)};
}

}  // namespace

void start(Launch launch) noexcept {
  const std::shared_ptr<Threads> threads = launch.device_context->threads;
  JobLabelPtr label = label_of(launch);
  const bool brief = launch.brief;
  submit(*threads, Job(std::make_shared<KernelWork>(std::move(launch)), std::move(label)), brief);
}

std::unique_ptr<Scope> start_coroutine(Launch launch, const std::shared_ptr<Strand>& strand, bool on_strand) {
  auto scope = on_strand ? std::make_unique<Scope>(strand->executor())
                         : std::make_unique<Scope>(compute_strand_for(strand, launch));
  scope->spawn(run_coroutine(std::make_unique<Run>(std::move(launch))));
  return scope;
}

}  // namespace coterie::detail
