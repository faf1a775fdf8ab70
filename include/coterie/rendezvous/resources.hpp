#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <tuple>
#include <typeindex>
#include <vector>

namespace coterie {

/// How long a resource or a variable lasts.
enum class Lifetime : std::uint8_t {
  step,     ///< Until the step of the op that made it ends.
  context,  ///< Until its context ends on that task. No other context sees it.
  server,   ///< Until it is dropped, or the server stops. All clients share it.
};

/// The enumerator's own spelling.
std::string_view to_string(Lifetime lifetime) noexcept;

namespace detail {

/// The resources of one lifetime on one task, by device, name and type. Thread-safe. Users' constructors and
/// destructors never run under its lock, so they may use it themselves.
class Resources {
 public:
  using Key = std::tuple<std::uint16_t, std::string, std::type_index>;
  using Object = std::shared_ptr<void>;

  /// Null if there is none, or it is still being made.
  Object find(const Key& key) const;
  /// Of callers that race, one runs `make` and the rest wait for it. If it throws, the next runs its own.
  Object find_or_make(const Key& key, const std::function<Object()>& make);
  void set(const Key& key, Object object);
  /// Drops every type's resource of that name, and says whether there was one.
  bool drop(std::uint16_t device, const std::string& name);
  void clear();

  /// The names of the device's resources, sorted and without repeats.
  std::vector<std::string> names(std::uint16_t device) const;
  std::size_t size() const;

 private:
  mutable std::mutex mutex_;
  std::map<Key, Object> objects_;
  std::map<Key, std::weak_ptr<std::mutex>> makers_;
};

/// One step's state on one task.
struct StepScope {
  explicit StepScope(std::uint64_t step) noexcept : id(step) {}

  const std::uint64_t id;
  std::atomic<bool> cancelled{false};
  Resources resources;
};

}  // namespace detail
}  // namespace coterie
