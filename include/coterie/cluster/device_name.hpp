#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/error.hpp>

#include <compare>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace coterie {

/// The name of a device or a task, or a pattern of such names: `/job:worker/replica:0/task:1/device:CPU:0`, in which
/// any field may be left open. Names compare by their fields, in that order, so task 2 sorts before task 10.
class DeviceName {
 public:
  /// Leaves every field open, which makes the pattern that matches all names.
  DeviceName() = default;
  /// As `parse`, so that a string serves wherever a name is wanted.
  DeviceName(std::string_view text) : DeviceName(parse(text)) {}
  DeviceName(const std::string& text) : DeviceName(parse(text)) {}
  DeviceName(const char* text);

  /// Reads any of `/job:NAME`, `/replica:N`, `/task:N` and `/device:TYPE[:N]`, in any order. `*` leaves a field open,
  /// `/cpu:N` and `/gpu:N` name devices too, and the first slash is optional. Throws `invalid_argument` with the
  /// position of the fault, counted from zero.
  static DeviceName parse(std::string_view text);
  /// `/job:JOB/replica:0/task:TASK`. Throws `invalid_argument` for a job or a number that `parse` would refuse.
  static DeviceName of_task(std::string job, int task);

  /// The job. Each of the accessors `job` to `index` is empty if its field is left open.
  const std::optional<std::string>& job() const& noexcept { return fields().job; }
  std::optional<std::string> job() const&& { return fields().job; }
  std::optional<int> replica() const noexcept { return fields().replica; }
  std::optional<int> task() const noexcept { return fields().task; }
  /// The kind of device, in upper case.
  const std::optional<std::string>& type() const& noexcept { return fields().type; }
  std::optional<std::string> type() const&& { return fields().type; }
  /// The device's number among those of its type on its task.
  std::optional<int> index() const noexcept { return fields().index; }

  /// This name with another device. Throws `invalid_argument` for a type or a number that `parse` would refuse.
  DeviceName with_device(std::string type, int index) const;
  /// This name with the device's type and index left open.
  DeviceName task_name() const;
  /// The fields of both names. Throws `invalid_argument`, naming the field, if they disagree on one.
  DeviceName merged(const DeviceName& other) const;

  /// Whether `name` has every field that this pattern sets, with the same value.
  bool matches(const DeviceName& name) const noexcept;

  /// The fields that are set, in the order job, replica, task, device. `parse` reads it back.
  std::string str() const;
  operator std::string() const { return str(); }

  friend bool operator==(const DeviceName& a, const DeviceName& b) noexcept {
    return a.fields_ == b.fields_ || a.fields() == b.fields();
  }
  friend std::strong_ordering operator<=>(const DeviceName& a, const DeviceName& b) noexcept {
    return a.fields() <=> b.fields();
  }
  friend std::ostream& operator<<(std::ostream& out, const DeviceName& name);

 private:
  struct Fields {
    std::optional<std::string> job;
    std::optional<int> replica;
    std::optional<int> task;
    std::optional<std::string> type;
    std::optional<int> index;

    friend std::strong_ordering operator<=>(const Fields&, const Fields&) = default;
  };

  static DeviceName with(Fields fields);
  static const Fields& all_open() noexcept;
  const Fields& fields() const noexcept { return fields_ ? *fields_ : all_open(); }

  /// The fields are shared, because each send and receive copies a name and compares it with the previous one.
  std::shared_ptr<const Fields> fields_;
};

/// As `name.str()`.
inline std::string to_string(const DeviceName& name) { return name.str(); }

namespace detail {

/// Lists, for an error's text, the first few of `names`, and how many more there are.
std::string list_names(std::span<const DeviceName> names);

}  // namespace detail

}  // namespace coterie
