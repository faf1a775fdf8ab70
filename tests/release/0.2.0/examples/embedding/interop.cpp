// The user's memory, DLPack, fmt and a log sink, from blocking code.

#include <future>
#include <vector>

#include <fmt/format.h>

#include "examples.hpp"

#if __has_include(<dlpack/dlpack.h>)
#include <coterie/dlpack.hpp>
#endif

namespace {

void cross_dlpack([[maybe_unused]] const co::Tensor& tensor) {
#if __has_include(<dlpack/dlpack.h>)
  DLManagedTensor* exported = co::to_dlpack(tensor);      // for a consumer, which calls its deleter
  const co::Tensor imported = co::from_dlpack(exported);  // from a producer; Coterie calls its deleter
  support::check(imported.bytes().data() == tensor.bytes().data(), "DLPack copies nothing either way");
#endif
}

}  // namespace

void interop() {
  const std::vector<float> samples{1, -2, 3, -4};
  std::promise<void> released;

  co::Runtime runtime;
  co::ServerOptions options;
  options.log = [](co::LogLevel /*level*/, std::string_view line) { fmt::print("coterie: {}\n", line); };
  const co::Server server = runtime.wait(co::Server::start(options));
  const co::Context ctx = runtime.wait(co::Context::connect(cluster_of(server)));
  const co::Device worker = ctx.device("/job:worker");

  co::Tensor wrapped = co::Tensor::wrap<float>({2, 2}, samples, [&] { released.set_value(); });
  std::future<co::Tensor> pending = runtime.future(worker.run("Abs", wrapped).fetch());
  wrapped = {};
  released.get_future().wait();  // `samples` may now change, or go
  const co::Tensor result = pending.get();

  const std::string line = fmt::format("{} from {}", result, worker.name());
  support::check(line == "f32[2,2] [[1, 2], [3, 4]] from /job:worker/replica:0/task:0/device:CPU:0", line);
  cross_dlpack(result);
}
