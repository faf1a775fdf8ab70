#pragma once

#include <coterie/base/error.hpp>
#include <coterie/cluster/device_name.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace coterie::detail {

/// A task's join epoch: its number in one context, drawn afresh each time that it is added or replaced. Handles,
/// channels and links name members, not tasks, so nothing meant for an earlier membership can reach the present one.
using MemberId = std::uint32_t;
inline constexpr MemberId client_member = 0;

/// A device, in the numbers that the wire uses.
struct Place {
  MemberId member = 0;
  std::uint16_t device = 0;

  friend auto operator<=>(const Place&, const Place&) = default;
};

/// The types of a task's devices that are no CPUs. Their numbers follow those of its CPU devices.
using DeviceTypes = std::vector<std::string>;

/// The full name of a device of `task`. A number that is in no other device's range is taken for a CPU's.
DeviceName name_device(const DeviceName& task, std::uint16_t cpus, const DeviceTypes& types, std::uint16_t device);

/// An error on its way through the dataflow.
struct Failure {
  Error error;
  /// What failed first: an op's id, or `origin_of` a member. With it, `sync` reports each cause once. Zero until known.
  std::uint64_t origin = 0;
};
using FailurePtr = std::shared_ptr<const Failure>;

inline FailurePtr make_failure(const Error& error, std::uint64_t origin = 0) {
  return std::make_shared<const Failure>(Failure{error, origin});
}
constexpr std::uint64_t origin_of(MemberId member) { return (std::uint64_t{1} << 63U) | member; }
constexpr bool is_member_origin(std::uint64_t origin) { return origin >= origin_of(0); }

/// An immutable snapshot of a session's membership.
struct View {
  struct Member {
    MemberId id = 0;
    DeviceName task{};
    std::string address{};
    /// The number of CPU devices; zero while that is not known.
    std::uint16_t devices = 0;
    std::optional<Error> lost{};
    DeviceTypes device_types{};

    DeviceName name_of(std::uint16_t device) const { return name_device(task, devices, device_types, device); }
  };

  /// Every member so far has a lower id. A lower id that is absent has left, and any other is still to come.
  MemberId next_member = 1;
  /// Sorted by id; the client is the first.
  std::vector<Member> members{};
  /// The number of updates that the context has committed.
  std::uint64_t updates = 0;

  const Member* find(MemberId id) const noexcept;
  /// The one device that `pattern` means; for a task, its first. Throws `not_found` or `invalid_argument`.
  Place resolve(const DeviceName& pattern) const;
  /// The device's full name; an empty `DeviceName` if its member is not in this view.
  DeviceName name_of(Place place) const;
};
using ViewPtr = std::shared_ptr<const View>;

/// What changed between two views.
struct ViewDelta {
  /// The members from `first` to `last` each have this many CPU devices.
  struct DeviceCount {
    MemberId first = 0, last = 0;
    std::uint16_t devices = 0;
  };

  // `next_member` and `updates` are those of the new view.
  MemberId next_member = 1;
  std::uint64_t updates = 0;
  /// Sorted by id, and all below `next_member`.
  std::vector<View::Member> changed{};
  std::vector<MemberId> removed{};
  /// For members of which only the number of CPU devices has become known, as it does for all of them at a connect.
  std::vector<DeviceCount> device_counts{};
};

ViewDelta delta_between(const View& before, const View& now);
ViewPtr apply_delta(const View& before, const ViewDelta& delta);

}  // namespace coterie::detail
