#pragma once

#include <coterie/base/threads.hpp>
#include <coterie/kernel/builtin.hpp>
#include <coterie/net/requests.hpp>
#include <coterie/tensor/buffer.hpp>

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace coterie::detail {

/// Where tensors live and kernels run. A server owns its devices, and its sessions borrow them.
struct LocalDevice {
  std::shared_ptr<Allocator> allocator;
  std::shared_ptr<Threads> threads;
};

/// A task's devices and ops. Its CPU devices share one memory budget and one set of threads.
class Equipment {
 public:
  Equipment(Registry ops, std::size_t cpu_devices, std::size_t max_memory, std::size_t threads, Compute compute)
      : ops_(std::move(ops)),
        allocator_(std::make_shared<Allocator>(max_memory)),
        threads_(std::make_shared<Threads>(threads, std::move(compute))),
        devices_(cpu_devices, LocalDevice{allocator_, threads_}) {
    builtin::add_to(ops_);
  }

  const std::vector<std::shared_ptr<const Op>>& ops() const noexcept { return RegistryAccess::ops(ops_); }
  std::vector<OpSignature> signatures() const {
    std::vector<OpSignature> signatures;
    for (const auto& op : ops()) signatures.push_back({op->name, op->min_inputs, op->max_inputs, op->outputs});
    return signatures;
  }
  const std::vector<LocalDevice>& devices() const noexcept { return devices_; }
  /// Tensors from other tasks arrive in its memory.
  const std::shared_ptr<Allocator>& allocator() const noexcept { return allocator_; }

  /// Those of `Lifetime::server`.
  const std::shared_ptr<Resources>& resources() const noexcept { return resources_; }
  const std::shared_ptr<Mailboxes>& mailboxes() const noexcept { return mailboxes_; }

  void add_to(Stats& stats) const {
    stats.allocated_bytes += allocator_->bytes_in_use();
    stats.resources += resources_->size();
    stats.buffered_bytes += mailboxes_->bytes();
  }

  /// Gives back the threads, the resources and the spare memory. Tensors stay valid.
  void retire(const Error& reason) const noexcept {
    mailboxes_->close(reason);
    resources_->clear();
    threads_->stop();
    allocator_->stop_pooling();
  }

 private:
  Registry ops_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<Threads> threads_;
  std::vector<LocalDevice> devices_;
  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
  std::shared_ptr<Mailboxes> mailboxes_ = std::make_shared<Mailboxes>();
};

}  // namespace coterie::detail
