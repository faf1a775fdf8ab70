#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace coterie::detail {

/// The limits that a container or a batch system has put on this process, by either version of control groups. The
/// tightest on the way up to the root counts.
class ControlGroup {
 public:
  /// `root` stands for `/`.
  explicit ControlGroup(const std::string& root);
  /// Read once.
  static const ControlGroup& of_process();

  /// How many cores' worth of time the group may use.
  std::optional<double> cores() const noexcept { return cores_; }
  /// In bytes, with the swap that the group may use.
  std::optional<std::size_t> memory() const noexcept { return memory_; }
  /// What the group with that limit now holds and the kernel cannot drop: all but cached files.
  std::size_t memory_in_use() const;

 private:
  void read_cores(const std::string& folder);
  void read_memory(const std::string& folder, std::size_t host_swap);

  std::optional<double> cores_;
  std::optional<std::size_t> memory_;
  std::string memory_folder_;
};

}  // namespace coterie::detail
