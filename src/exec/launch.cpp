#include <coterie/exec/launch.hpp>

namespace coterie::detail {
namespace {

class KernelWork final : public Work {
 public:
  explicit KernelWork(Launch launch) : launch_(std::move(launch)) {}
  KernelWork(const KernelWork&) = delete;
  KernelWork& operator=(const KernelWork&) = delete;
  ~KernelWork() override {
    if (!started())
      launch_.done({}, Error(Code::cancelled, "the scheduler dropped the kernel's job without running it"));
  }

 private:
  void run() noexcept override {
    Launch launch = std::move(launch_);  // the host may keep its copies of the job for long
    std::vector<Tensor> outputs(launch.op->outputs);
    std::optional<Error> error;
    try {
      if (launch.workplace->stopping) throw Error(Code::cancelled, "the context has ended");
      invoke(*launch.op, *launch.workplace, {launch.inputs, outputs, launch.attributes});
    } catch (...) {
      error = to_error(std::current_exception());
    }
    launch.inputs.clear();
    launch.done(std::move(outputs), std::move(error));
  }

  Launch launch_;
};

}  // namespace

void start(Launch launch) noexcept {
  const std::shared_ptr<Threads> threads = launch.workplace->threads;
  try {
    threads->submit(Job(std::make_shared<KernelWork>(std::move(launch))));
  } catch (...) {  // NOLINT(bugprone-empty-catch): the job was dropped unrun, which has failed its op.
  }
}

}  // namespace coterie::detail
