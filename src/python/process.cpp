#include "python/process.hpp"

#include <pthread.h>
#include <unistd.h>

namespace coterie::python {
namespace {

std::atomic<Process*> this_process{nullptr};

}  // namespace

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // At exit, Python before 3.14 ends a daemon thread here by unwinding its stack, which would abort the process.
    for (;;) pause();
  }
}

void JobQueue::push(Job job) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  jobs_.push_back(std::move(job));
  changed_.notify_one();
}

void JobQueue::release(PyObject* object) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return;  // `PyGILState_Check` tells nothing once the interpreter is gone
    if (PyGILState_Check() == 0) {
      jobs_.emplace_back([object] {
        Py_DECREF(object);
        return nb::object();
      });
      return changed_.notify_one();
    }
  }
  Py_DECREF(object);
}

nb::object JobQueue::take() {
  for (;;) {
    Job job;
    {
      const WithoutGil released;
      std::unique_lock lock(mutex_);
      ++takers_;
      changed_.wait(lock, [this] { return closed_ || !jobs_.empty(); });
      --takers_;
      if (!jobs_.empty()) {
        job = std::move(jobs_.front());
        jobs_.pop_front();
      }
    }
    if (!job) return nb::none();
    if (nb::object call = job()) return call;
  }
}

bool JobQueue::attended() {
  const std::lock_guard lock(mutex_);
  return takers_ != 0;
}

void JobQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

void Lanes::push(std::uintptr_t lane, std::size_t width, JobQueue::Job job) {
  {
    const std::lock_guard lock(mutex_);
    Lane& own = lanes_[lane];
    own.jobs.push_back(std::move(job));
    if (own.threads >= width) return;
    ++own.threads;
  }
  threads_.push([this, lane] { return nb::make_tuple(run_lane, nb::cast(this, nb::rv_policy::reference), lane); });
}

nb::object Lanes::take(std::uintptr_t lane) {
  for (;;) {
    JobQueue::Job job;
    {
      const std::lock_guard lock(mutex_);
      Lane& own = lanes_.at(lane);
      if (own.jobs.empty()) {
        if (--own.threads == 0) lanes_.erase(lane);
        return nb::none();
      }
      job = std::move(own.jobs.front());
      own.jobs.pop_front();
    }
    if (nb::object call = job()) return call;
  }
}

Deadlines::Entry::Entry(Deadlines& deadlines, Time when, std::function<void()> on_expiry)
    : deadlines_(&deadlines), place_(deadlines.entries_.emplace(when, this)), on_expiry_(std::move(on_expiry)) {
  deadlines.arm();
}

Deadlines::Entry::~Entry() {
  if (deadlines_ != nullptr) deadlines_->entries_.erase(place_);
}

void Deadlines::arm() {
  if (entries_.empty() || entries_.begin()->first >= armed_for_) return;
  timer_.expires_at(armed_for_ = entries_.begin()->first);
  timer_.async_wait([this](const asio::error_code& replaced) {
    if (replaced) return;
    armed_for_ = Time::max();
    for (const Time now = Time::clock::now(); !entries_.empty() && entries_.begin()->first <= now;) {
      Entry& entry = *entries_.extract(entries_.begin()).mapped();
      entry.deadlines_ = nullptr;
      entry.on_expiry_();
    }
    arm();
  });
}

Process& Process::current() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { this_process = nullptr; });
  if (this_process == nullptr) this_process = new Process;
  return *this_process;
}

bool Process::is_current() const noexcept { return this == this_process.load(std::memory_order_relaxed); }

void Process::check() const {
  if (is_current()) return;
  throw Error(Code::failed_precondition, "this object belongs to the process that forked this one: make another here");
}

SharedObject share(nb::object object) {
  return {object.release().ptr(), [](PyObject* unused) {
            Process* process = this_process;
            if (process != nullptr) return process->callbacks.release(unused);
            Py_DECREF(unused);  // the library has no thread, so this is one of Python's
          }};
}

}  // namespace coterie::python
