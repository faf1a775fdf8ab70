#include "simulation/workload.hpp"

#include <fmt/format.h>

namespace simulation {

co::Tensor pattern(std::size_t length, std::uint64_t salt) {
  co::Tensor tensor = co::Tensor::empty(co::DType::u32, {length});
  std::uint32_t* words = tensor.mutable_values<std::uint32_t>().data();
  for (std::size_t i = 0; i < length; ++i) words[i] = static_cast<std::uint32_t>((salt + i) * 2'654'435'761U);
  return tensor;
}

co::Device Workload::any_device() { return dice.one_in(8) ? context.local() : any_worker(); }

co::Device Workload::any_worker() {
  const co::DeviceName task = dice.pick_from(context.tasks());
  return dice.pick_from(context.devices(task));
}

co::Tensor Workload::any_tensor() {
  const std::size_t length = dice.pick_from(cluster.plan.lengths);
  return pattern(length, dice.roll());
}

Value Workload::any_value() {
  if (!values.empty() && !dice.one_in(6)) return dice.pick_from(values);
  const co::Device device = any_device();
  return put(device, any_tensor());
}

Value Workload::put(const co::Device& device, const co::Tensor& tensor) {
  cluster.world.note(fmt::format("  put {} bytes on {}", tensor.size_bytes(), device.name().str()));
  return {device.put(tensor), tensor, lineage_of(device)};
}

void Workload::keep(Value value) {
  constexpr std::size_t most = 10;
  if (values.size() < most) {
    values.push_back(std::move(value));
  } else {
    values[dice.below(most)] = std::move(value);
  }
}

co::Async<bool> Workload::verify(Value value) {
  const std::string what = "fetch from " + value.handle.device().name().str();
  const co::Result<co::Tensor> got = co_await judged(what, value.lineage, value.handle.fetch());
  if (got) compare(*got, value.expected);
  co_return got.has_value();
}

void Workload::compare(const co::Tensor& got, const co::Tensor& expected) {
  expect(got == expected, "a value differs from its reference");
}

void Workload::expect(bool holds, const std::string& rule) {
  if (!holds) cluster.world.fail(rule);
}

Lineage Workload::provoke(const Lineage& lineage, co::Code code) {
  everything = everything.allowing(code);
  return lineage.allowing(code);
}

std::size_t Workload::begin_wait(const std::string& what) {
  cluster.world.note(fmt::format("  wait {}: {}", ++waits_begun_, what));
  waits_.emplace(waits_begun_, what);
  return waits_begun_;
}

void Workload::end_wait(std::size_t number, const Lineage& lineage, const co::Error* error) {
  const std::string what = fmt::format("wait {} ({})", number, waits_.extract(number).mapped());
  ++(error != nullptr ? errors : successes);
  if (error != nullptr) return judge(what, lineage, *error);
  cluster.world.note("  " + what + " succeeded");
  if (lineage.doomed) cluster.world.fail(what + " succeeded, though it depends on an op that failed");
}

void Workload::judge(const std::string& what, const Lineage& lineage, const co::Error& error) {
  const std::string outcome = fmt::format("{} failed with {}", what, co::to_string(error.code()));
  cluster.world.note("  " + outcome);
  cluster.world.remark(fmt::format("    {}", error.what()));
  if (!accounts_for(lineage, error))
    cluster.world.fail(fmt::format("{} for no good reason: {}", outcome, error.what()));
}

bool Workload::accounts_for(const Lineage& lineage, const co::Error& error) const {
  const co::Code code = error.code();
  if (lineage.allows(code) || (closed && code == co::Code::aborted)) return true;
  if (code == co::Code::resource_exhausted) return cluster.plan.tight || (lineage.hosts & cluster.plan.budgeted).any();
  const Damage& damage = cluster.damage;
  if (code == co::Code::not_found)
    return (lineage.named & (damage.struck | damage.retired | cluster.plan.budgeted)).any();
  if ((code != co::Code::unavailable && code != co::Code::aborted) || error.task().empty()) return false;
  // A member that has no memory for a collective breaks its group, which all then report as `unavailable`.
  if ((lineage.hosts & cluster.plan.budgeted).test(host_of(error.task())) &&
      error.message().find("(max_memory)") != std::string::npos)
    return true;
  const Hosts suspects = damage.suspects(lineage.hosts);
  // A link's failure names both its ends, since neither can tell which is at fault.
  for (Host host = 1; host <= cluster.plan.workers; ++host) {
    if (suspects.test(host) && error.message().starts_with("its link to " + task_of(host).str() + " ")) return true;
  }
  return suspects.test(host_of(error.task()));
}

std::string Workload::open_waits() const {
  std::string text;
  for (const auto& [number, what] : waits_) text += fmt::format("; wait {} ({})", number, what);
  return text;
}

}  // namespace simulation
