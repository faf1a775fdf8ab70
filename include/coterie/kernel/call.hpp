#pragma once

#include <coterie/base/threads.hpp>
#include <coterie/tensor/attribute.hpp>
#include <coterie/tensor/tensor.hpp>

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace coterie {
namespace detail {

/// What a device lends to its kernels.
struct Workplace {
  std::string device;
  std::shared_ptr<Allocator> allocator;
  std::shared_ptr<Threads> threads;
  std::atomic<bool> stopping{false};
};

/// One run of an op, as its executor holds it.
struct Invocation {
  std::span<Tensor> inputs;
  std::span<Tensor> outputs;
  std::span<const Attribute> attributes;
};

}  // namespace detail

/// A kernel's window on its op and its device. It is valid until the kernel returns.
class Call {
 public:
  Call(const detail::Workplace& workplace, detail::Invocation invocation) noexcept
      : workplace_(workplace), invocation_(invocation) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() = default;

  /// The full name of the device that runs the op.
  const std::string& device() const noexcept { return workplace_.device; }

  bool has_attr(std::string_view name) const noexcept { return find(name) != nullptr; }
  /// The attribute as a bool, a number, a `std::string`, a `DType`, a `Shape`, or a `std::vector` of `std::int64_t`
  /// or `double`. Throws `invalid_argument` if it is missing or does not fit.
  template <class T>
  T attr(std::string_view name) const {
    const Attribute* found = find(name);
    if (found == nullptr) throw Error(Code::invalid_argument, "attribute '" + std::string(name) + "' is missing");
    return detail::read_attribute<T>(*found);
  }
  /// The same, but `fallback` if it is missing.
  template <class T>
  T attr(std::string_view name, T fallback) const {
    const Attribute* found = find(name);
    return found != nullptr ? detail::read_attribute<T>(*found) : std::move(fallback);
  }

  /// An uninitialised tensor from the device's pool. Throws `resource_exhausted` past the task's memory budget.
  Tensor allocate(DType dtype, Shape shape) const {
    return detail::TensorAccess::allocate(dtype, std::move(shape), workplace_.allocator);
  }

  /// Calls `body(begin, end)` for disjoint pieces of `[0, size)` on the device's threads, and returns when all have
  /// ended. Pieces are at least `grain` long, so small work stays on this thread.
  template <class Body>
  void parallel_for(std::size_t size, std::size_t grain, const Body& body) const {
    if (size / 2 >= grain && threads() > 1) {
      workplace_.threads->parallel_for(size, grain, std::cref(body));
    } else if (size > 0) {
      body(std::size_t{0}, size);
    }
  }
  /// How many threads `parallel_for` may use.
  std::size_t threads() const noexcept { return workplace_.threads->count(); }

  /// Whether the result is no longer wanted. A long kernel should poll this, and return or throw.
  bool stop_requested() const noexcept { return workplace_.stopping.load(std::memory_order_relaxed); }

 private:
  const Attribute* find(std::string_view name) const noexcept {
    for (const Attribute& attribute : invocation_.attributes) {
      if (attribute.name == name) return &attribute;
    }
    return nullptr;
  }

  const detail::Workplace& workplace_;
  detail::Invocation invocation_;
};

}  // namespace coterie
