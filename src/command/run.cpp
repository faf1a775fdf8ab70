#include <coterie/coterie.hpp>

#include <filesystem>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "base/refuse.hpp"
#include "client/state.hpp"
#include "cluster/variables.hpp"
#include "command/commands.hpp"
#include "command/terminal.hpp"

namespace coterie::detail {
namespace {

/// The one task that `device` can be on. Only that task is dialled, so that another task that is down cannot fail the
/// run.
ClusterSpec::Task choose_task(const ClusterSpec& cluster, const DeviceName& device) {
  std::vector<ClusterSpec::Task> matches = cluster.tasks();
  std::erase_if(matches, [&](const ClusterSpec::Task& task) { return !device.task_name().matches(task.name()); });
  if (matches.empty()) {
    refuse<Code::not_found>("--on {} matches no task of the cluster {}", device.str(), cluster.str());
  }
  if (matches.size() > 1) {
    refuse("--on '{}' is ambiguous: it matches {} tasks, such as {} and {}", device.str(), matches.size(),
           matches[0].name().str(), matches[1].name().str());
  }
  return matches.front();
}

/// Finds the usual mistakes in the output paths before the op has run, rather than after.
void check_outputs(const std::vector<std::string>& outputs) {
  namespace fs = std::filesystem;
  std::set<fs::path> seen;
  for (const std::string& output : outputs) {
    std::error_code ignored;
    const fs::path path = fs::absolute(output, ignored);
    if (!fs::is_directory(path.parent_path(), ignored)) {
      refuse<Code::not_found>("-o {}: there is no such folder", output);
    }
    if (fs::is_directory(path, ignored)) refuse("-o {} is a folder", output);
    if (fs::is_character_file(path, ignored)) continue;  // `/dev/null` may stand for any number of unwanted outputs
    if (!seen.insert(path.lexically_normal()).second) refuse("-o {} is given twice", output);
  }
}

/// Checks the number of `-o` files against the task's op table. Counting handles would mean running the op first, and
/// an op with no output still returns one handle.
void check_output_count(const Device& device, const RunCommand& command) {
  const DeviceState& state = *state_of(device);
  const Outbox::Writer locked(*state.context->outbox);
  const OpTable* ops = member_of(state, locked)->ops_of(state.index);
  if (ops == nullptr) return;
  const std::size_t outputs = ops->find(command.op, command.inputs.size(), state.name).outputs;
  if (outputs == command.outputs.size()) return;
  refuse("{} has {} output{}, so it needs as many -o files, not {}", command.op, outputs, outputs == 1 ? "" : "s",
         command.outputs.size());
}

Async<std::vector<Tensor>> run_and_fetch(Context context, RunCommand command, std::vector<Tensor> inputs) {
  const Device device = context.device(command.device);
  check_output_count(device, command);
  const std::vector<Handle> handles = device.run_all({command.op, {}}, inputs, command.attributes);
  if (command.outputs.empty()) {
    co_await handles.front().ready();
    co_return std::vector<Tensor>();
  }
  std::vector<Tensor> results;
  results.reserve(handles.size());
  for (const Handle& handle : handles) results.push_back(co_await handle.fetch());
  co_return results;
}

Async<std::vector<Tensor>> run_in_context(ClusterSpec cluster, ContextOptions options, RunCommand command,
                                          std::vector<Tensor> inputs) {
  Context context = co_await Context::connect(std::move(cluster), std::move(options));
  co_return co_await finally(run_and_fetch(context, std::move(command), std::move(inputs)), context.close());
}

}  // namespace

void execute(const RunCommand& command) {
  const ClusterSpec::Task task = choose_task(ClusterSpec::load(command.cluster), command.device);
  ClusterSpec cluster;
  cluster.set(task.job, task.index, task.address);
  RunCommand placed = command;
  placed.device = command.device.merged(task.name());  // `/task:0` alone would match the client too

  ContextOptions options;
  if (command.connect_timeout) options.connect_timeout = *command.connect_timeout;
  options.secret = command.credentials.read_secret();
  options.tls = command.credentials.read_tls();
  options.transport = command.transport ? *command.transport : Variables::of_process().transport();
  options.log = log_to_stderr(command.log_level);

  // Files are read and written while no loop runs, so that a slow disk cannot make a lease expire.
  check_outputs(command.outputs);
  std::vector<Tensor> inputs;
  inputs.reserve(command.inputs.size());
  for (const std::string& path : command.inputs) inputs.push_back(load_npy(path));
  const std::vector<Tensor> results =
      sync_wait(run_in_context(std::move(cluster), std::move(options), std::move(placed), std::move(inputs)));
  for (std::size_t i = 0; i < results.size(); ++i) save_npy(command.outputs[i], results[i]);
}

}  // namespace coterie::detail
