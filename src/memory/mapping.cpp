#include <coterie/memory/mapping.hpp>

#include <coterie/base/error.hpp>

#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>
#include <utility>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

constexpr int seal_future_write = 0x0010;  // Linux 5.1, and missing from older headers

std::atomic<std::size_t> mappings_alive{0};

std::byte* map_private(std::size_t length) {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw Error(Code::resource_exhausted, fmt::format("the system has no memory for a tensor of {} bytes", length));
  }
  if (length >= huge_page) madvise(data, length, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

/// Whether keeping `descriptor` leaves the program three quarters of its descriptor limit. A new descriptor gets the
/// lowest free number, so its value tells how many are in use.
bool leaves_enough_descriptors(int descriptor) noexcept {
  constexpr rlim_t most = 4096;
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 && std::cmp_less(descriptor, std::min(limit.rlim_cur / 4, most));
}

}  // namespace

int make_memory_file(std::size_t length) noexcept {
  // Growing a file past RLIMIT_FSIZE would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && length > limit.rlim_cur) {
    errno = EFBIG;
    return -1;
  }
  const int descriptor = memfd_create("coterie", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (descriptor < 0 || (ftruncate(descriptor, static_cast<off_t>(length)) == 0 &&
                         fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0)) {
    return descriptor;
  }
  const int cause = errno;
  close(descriptor);
  errno = cause;
  return -1;
}

bool is_safe_to_map(int descriptor, std::size_t length) noexcept {
  const int seals = fcntl(descriptor, F_GET_SEALS);
  struct stat status{};
  struct statfs system{};
  return seals >= 0 && (seals & F_SEAL_SHRINK) != 0 && fstat(descriptor, &status) == 0 &&
         std::cmp_greater_equal(status.st_size, length) && fstatfs(descriptor, &system) == 0 &&
         system.f_type == TMPFS_MAGIC;
}

/// The mappings of memory files. A parent and its child would both write to those, so just before a fork each becomes a
/// private mapping of the same file. That copies nothing, and the file never changes again.
class Mapping::Shared {
 public:
  /// It is never destroyed, since static tensors may outlive it.
  static Shared& all() {
    static auto* const shared = new Shared;
    return *shared;
  }

  void add(Mapping* mapping) {
    const std::lock_guard lock(mutex_);
    mappings_.insert(mapping);
  }
  void remove(Mapping* mapping) noexcept {
    const std::lock_guard lock(mutex_);
    mappings_.erase(mapping);
  }

 private:
  Shared() {
    const auto after = [] { all().mutex_.unlock(); };
    pthread_atfork([] { all().lock_and_make_private(); }, after, after);
  }

  void lock_and_make_private() noexcept {
    mutex_.lock();
    for (Mapping* mapping : mappings_) {
      if (mapping->forked_.exchange(true)) continue;
      // `MAP_FIXED` could unmap the pages and then fail. If this fails, as the fork then likely will, they stay shared.
      const std::size_t length = mapping->length;
      void* copy = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, mapping->descriptor_, 0);
      if (copy != MAP_FAILED &&
          mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, mapping->data) == MAP_FAILED)
        munmap(copy, length);
    }
  }

  std::mutex mutex_;
  std::set<Mapping*> mappings_;
};

std::size_t Mapping::count() noexcept { return mappings_alive.load(std::memory_order_relaxed); }

Mapping::Mapping(std::size_t bytes, bool shareable) : requested_shareable_(shareable) {
  own = true;
  length = bytes;
  // Map private pages first even if `shareable` is set: only for those does the kernel refuse a size that it could
  // never provide.
  data = map_private(length);
  if (shareable) make_shareable();
  try {
    if (descriptor_ >= 0) Shared::all().add(this);
  } catch (const std::bad_alloc&) {
    munmap(data, length);
    close(descriptor_);
    throw;
  }
  mappings_alive.fetch_add(1, std::memory_order_relaxed);
}

void Mapping::make_shareable() {
  const int file = make_memory_file(length);
  if (file < 0) return;
  void* shared =
      leaves_enough_descriptors(file) ? mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  if (shared != MAP_FAILED && fcntl(file, F_ADD_SEALS, seal_future_write | F_SEAL_SEAL) == 0) {
    munmap(std::exchange(data, static_cast<std::byte*>(shared)), length);
    descriptor_ = file;
    return;
  }
  if (shared != MAP_FAILED) munmap(shared, length);
  close(file);
}

Mapping::~Mapping() {
  mappings_alive.fetch_sub(1, std::memory_order_relaxed);
  if (descriptor_ >= 0) Shared::all().remove(this);
  munmap(data, length);
  if (descriptor_ >= 0) close(descriptor_);
}

}  // namespace coterie::detail
