#include "base/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>

namespace coterie::detail {
namespace {

struct ForkState {
  std::mutex mutex;
  /// The inode that each descriptor had. Nobody reports a close: the number then names another file, or none.
  std::map<int, ino_t> sockets;
  std::atomic<std::uint32_t> forks{0};
  std::atomic<std::uint32_t> depth{0};
};

ino_t inode_of_socket(int descriptor) noexcept {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

/// The number stays taken, so that its owner does not later close a file of the child's own.
void disconnect(int descriptor) noexcept {
  close(descriptor);
  const int stand_in = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (stand_in < 0 || stand_in == descriptor) return;
  dup3(stand_in, descriptor, O_CLOEXEC);
  close(stand_in);
}

/// It is never destroyed, since a static object may make a socket or fork while the process exits.
ForkState& fork_state() {
  static ForkState* const state = [] {
    const auto before = [] {
      fork_state().mutex.lock();
      ++fork_state().forks;
    };
    const auto in_parent = [] { fork_state().mutex.unlock(); };
    const auto in_child = [] {
      ++fork_state().depth;
      for (const auto& [descriptor, inode] : fork_state().sockets) {
        if (inode_of_socket(descriptor) == inode) disconnect(descriptor);
      }
      fork_state().mutex.unlock();
    };
    auto* made = new ForkState;
    pthread_atfork(before, in_parent, in_child);
    return made;
  }();
  return *state;
}

}  // namespace

int keep_from_children(const std::function<int()>& open) {
  const std::lock_guard lock(fork_state().mutex);
  const int descriptor = open();
  if (descriptor < 0) return descriptor;
  if (const ino_t inode = inode_of_socket(descriptor); inode != 0) fork_state().sockets[descriptor] = inode;
  return descriptor;
}

std::uint32_t forks() noexcept { return fork_state().forks.load(std::memory_order_relaxed); }

std::uint32_t fork_depth() noexcept { return fork_state().depth.load(std::memory_order_relaxed); }

}  // namespace coterie::detail
