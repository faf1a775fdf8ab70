#include "remote/workers.hpp"

#include <coterie/tensor/bundle.hpp>

#include <algorithm>
#include <cmath>
#include <set>

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

/// A worker is given about this much work beyond what it runs, or enough for two round trips if those take longer.
constexpr Duration work_ahead = 2ms;
constexpr double most_calls_ahead = 256;
constexpr std::size_t most_bytes_ahead = std::size_t{32} << 20U;

}  // namespace

void PoolWorkers::update(const std::vector<CallPort::Worker>& present) {
  std::set<std::uint32_t> numbers;
  for (const CallPort::Worker& given : present) {
    numbers.insert(given.number);
    if (workers_.contains(given.number)) continue;
    const std::size_t threads = in_flight_ != 0 ? in_flight_ : given.threads;
    Worker& worker = workers_[given.number] = {given.number, given.task, threads, threads};
    worker.load = Load::idle;
    worker.place = list_of(Load::idle).insert(list_of(Load::idle).end(), &worker);
    sorted_.insert(std::ranges::upper_bound(sorted_, worker.number, {}, &Worker::number), &worker);
    ++live_;
  }
  for (Worker* worker : sorted_) {
    if (numbers.contains(worker->number) || std::exchange(worker->leaving, true)) continue;
    --live_;
    file(*worker);
  }
}

PoolWorkers::Worker PoolWorkers::remove(Worker& worker) {
  list_of(worker.load).erase(worker.place);
  std::erase(sorted_, &worker);
  live_ -= worker.leaving ? 0 : 1;
  backlog_ -= worker.flights.size() - std::min(worker.flights.size(), worker.threads);
  return std::move(workers_.extract(std::uint32_t{worker.number}).mapped());
}

PoolWorkers::Worker* PoolWorkers::find(std::uint32_t number) noexcept {
  const auto found = workers_.find(number);
  return found != workers_.end() ? &found->second : nullptr;
}

PoolWorkers::Worker* PoolWorkers::choose(Load most) const noexcept {
  for (std::size_t load = 0; load <= static_cast<std::size_t>(most); ++load) {
    if (!by_load_[load].empty()) return by_load_[load].front();
  }
  return nullptr;
}

/// Workers of one load take turns. But the one that became idle last is the first of those, since it is still awake.
void PoolWorkers::file(Worker& worker) {
  const std::size_t calls = worker.flights.size();
  Load load = calls == 0 ? Load::idle : Load::has_thread;
  if (calls >= worker.threads)
    load = calls < worker.window && worker.bytes < most_bytes_ahead ? Load::has_room : Load::full;
  if (worker.leaving || worker.isolated != nullptr) load = Load::full;
  std::list<Worker*>& list = list_of(load);
  list.splice(load == Load::idle ? list.begin() : list.end(), list_of(std::exchange(worker.load, load)), worker.place);
}

void PoolWorkers::add_flight(Worker& worker, const CallPtr& call, Instant now, bool isolated) {
  if (worker.flights.size() >= worker.threads) ++backlog_;
  worker.bytes += worker.flights.emplace_back(Flight{call, now, carried_bytes(as_encoded(call->payload))}).bytes;
  if (isolated) worker.isolated = call.get();
  file(worker);
}

void PoolWorkers::end_flight(Worker& worker, const RemoteCall& call, Instant now, std::optional<Duration> ran) {
  const auto flight = std::ranges::find(worker.flights, &call, [](const Flight& one) { return one.call.get(); });
  if (flight == worker.flights.end()) return;
  if (!ran) {
    worker.window = worker.threads;
  } else if (in_flight_ == 0) {
    worker.latency = std::clamp<Duration>(now - flight->sent - *ran, Duration::zero(), worker.latency);
    const double ahead = std::max(work_ahead, 2 * worker.latency) / std::max<Duration>(*ran, 1ns);
    const auto fitting =
        worker.threads +
        static_cast<std::size_t>(std::min(std::floor(ahead) * static_cast<double>(worker.threads), most_calls_ahead));
    // It grows slowly and shrinks fast, so that a few short calls among long ones do not open it.
    worker.window = fitting > worker.window ? worker.window + 1 : std::max(fitting, worker.window / 2);
  }
  if (worker.flights.size() > worker.threads) --backlog_;
  if (worker.isolated == &call) worker.isolated = nullptr;
  worker.bytes -= flight->bytes;
  worker.flights.erase(flight);
  file(worker);
}

}  // namespace coterie::detail
