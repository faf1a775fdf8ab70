#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <atomic>
#include <cstddef>
#include <memory>

namespace coterie::detail {

/// The pages behind a large buffer, as far as a link needs to know of them.
struct Pages {
  std::byte* data = nullptr;
  std::size_t length = 0;
  /// Whether this is a `Mapping`; if not, the pages are on loan from another process.
  bool own = false;
  /// Set if another process may still read the pages and will never report that it has stopped. Exposed pages are never
  /// written again.
  mutable std::atomic<bool> exposed{false};
};

/// Pages that this process has mapped and owns.
class Mapping : public Pages, public std::enable_shared_from_this<Mapping> {
 public:
  /// Throws `resource_exhausted`. A request for `shareable` pages is met only while the process has descriptors to
  /// spare.
  Mapping(std::size_t bytes, bool shareable);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// The descriptor of a sealed file with no name, which others can map only to read; negative for private pages.
  int descriptor() const noexcept { return forked() ? -1 : descriptor_; }
  /// Whether a fork has made shared pages private.
  bool forked() const noexcept { return forked_.load(); }
  /// How many mappings this process has.
  static std::size_t count() noexcept;
  bool requested_shareable() const noexcept { return requested_shareable_; }

 private:
  class Shared;

  void make_shareable();

  int descriptor_ = -1;
  bool requested_shareable_;
  std::atomic<bool> forked_{false};
};

/// Makes a sealable memory file of `length` bytes with no name. Returns its descriptor, or -1 with `errno` set.
int make_memory_file(std::size_t length) noexcept;
/// Whether the file has at least `length` bytes and can never shrink, so that a mapping of it cannot fault.
bool is_safe_to_map(int descriptor, std::size_t length) noexcept;

}  // namespace coterie::detail
