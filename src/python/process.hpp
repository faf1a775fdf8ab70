#pragma once

// What the bindings keep for each process. No thread of the library ever takes the GIL: a loop that waited for it would
// miss heartbeats, and would hang or crash at exit. Whatever needs Python goes to a `JobQueue` instead.

#include <coterie/base/runtime.hpp>
#include <cstdint>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include <nanobind/nanobind.h>
#include <asio/steady_timer.hpp>

namespace coterie::python {

namespace nb = nanobind;

/// Releases the GIL until the end of the scope.
class WithoutGil {
 public:
  WithoutGil() noexcept : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

/// Work for Python's own threads, which any thread may add.
class JobQueue {
 public:
  /// Runs with the GIL. It gives a tuple of a callable and its arguments, for Python to call, or else nothing.
  using Job = std::function<nb::object()>;

  void push(Job job);
  /// Drops a reference: at once if this thread has the GIL, and otherwise by a job.
  void release(PyObject* object) noexcept;
  /// Waits for the next call, without the GIL. Gives `None` once the queue is closed.
  nb::object take();
  /// Whether a thread is waiting in `take`.
  bool attended();
  /// For the interpreter's exit. Later jobs are dropped, and later references leak.
  void close();
  /// Needs the GIL, as `close` does.
  bool closed() const noexcept { return closed_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  int takers_ = 0;
  bool closed_ = false;
};

/// Short jobs in lanes. A few threads of a `JobQueue` run a lane's jobs one after another, and keep the GIL between
/// them.
class Lanes {
 public:
  explicit Lanes(JobQueue& threads) : threads_(threads) {}

  /// At most `width` jobs of the lane run at once.
  void push(std::uintptr_t lane, std::size_t width, JobQueue::Job job);
  /// The lane's next call. After `None` the thread has left the lane.
  nb::object take(std::uintptr_t lane);

  /// The package's function that takes and runs a lane's jobs. It is set at import, and never freed.
  static inline nb::handle run_lane;

 private:
  struct Lane {
    std::deque<JobQueue::Job> jobs;
    std::size_t threads = 0;
  };

  JobQueue& threads_;
  std::mutex mutex_;
  std::map<std::uintptr_t, Lane> lanes_;
};

/// Deadlines that share one timer, so that a wait that ends in time makes no system call for its own. Used on the loop.
class Deadlines {
 public:
  using Time = std::chrono::steady_clock::time_point;

  /// Calls a function at a time, unless it is destroyed first.
  class Entry {
   public:
    Entry(Deadlines& deadlines, Time when, std::function<void()> on_expiry);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

   private:
    friend class Deadlines;

    Deadlines* deadlines_;  // null once it has expired
    std::multimap<Time, Entry*>::iterator place_;
    std::function<void()> on_expiry_;
  };

  explicit Deadlines(const asio::any_io_executor& executor) : timer_(executor) {}

 private:
  void arm();

  std::multimap<Time, Entry*> entries_;
  asio::steady_timer timer_;
  Time armed_for_ = Time::max();
};

/// It is never destroyed. A forked child leaves its parent's alone, and makes its own.
struct Process {
  /// The first call in a process needs the GIL.
  static Process& current();
  /// False in a child that has inherited this one.
  bool is_current() const noexcept;
  /// Throws `failed_precondition` unless `is_current`.
  void check() const;

  Runtime runtime;
  Deadlines deadlines{runtime.executor()};
  JobQueue callbacks;
  JobQueue kernels;
  Lanes ended_calls{callbacks};
  /// One lane for each server.
  Lanes procedures{kernels};
  /// Whether a thread has driven the loop since the I/O thread was last told to take over.
  bool driven = false;
};

/// A reference to a Python object that any thread may copy and drop.
using SharedObject = std::shared_ptr<PyObject>;
SharedObject share(nb::object object);

/// An object of the library that belongs to the process that made it. In a forked child it would write to its parent's
/// rings or wait for a lock that nobody will release, so there it can be neither used nor destroyed.
template <class T>
class Owned {
 public:
  Owned(T value) : value_(std::move(value)) {}
  Owned(Owned&& other) noexcept : process_(other.process_), value_(std::move(other.value_)) {}
  Owned& operator=(Owned&&) = delete;
  ~Owned() {
    if (process_->is_current()) value_.~T();
  }

  const T& operator*() const {
    process_->check();
    return value_;  // NOLINT(cppcoreguidelines-pro-type-union-access)
  }
  const T* operator->() const { return &**this; }

 private:
  const Process* process_ = &Process::current();
  union {
    T value_;  // NOLINT(readability-identifier-naming): private, like its union
  };
};

}  // namespace coterie::python
