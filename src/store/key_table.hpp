#pragma once

#include <coterie/base/promise.hpp>

#include <map>
#include <set>
#include <string>

#include "cluster/view.hpp"
#include "wire/store_requests.hpp"

namespace coterie::detail {

/// The store's keys, and the waits for them, without I/O. Used on the holder's strand.
class KeyTable {
 public:
  static constexpr std::size_t longest_key = 1024;
  static constexpr std::size_t longest_value = 8U << 20U;
  /// Shared, so that many waits for one large value do not each copy it at once.
  using Value = std::shared_ptr<const std::string>;

  explicit KeyTable(std::size_t most_bytes) : most_bytes_(most_bytes) {}

  /// Throws `invalid_argument` if the key or the value is too long, or the key is empty.
  static void check(const StoreCall& call);

  /// Applies a write or a `list`. One that throws has changed nothing.
  StoreCall::Reply apply(MemberId from, StoreCall call);
  /// Null if the key is not there.
  Value find(const std::string& key) const;
  /// The key's value now, or else the next that it is given, even if it is erased at once. The caller keeps the table.
  Async<Value> await(std::string key);
  /// Erases the keys that go with that member.
  void on_gone(MemberId member);
  void close(const Error& reason);

 private:
  struct Entry {
    Value value;
    std::optional<MemberId> owner;
  };

  void set(MemberId from, const StoreCall& call, std::string value);
  bool erase(const std::string& key);
  std::int64_t sum_for(const StoreCall& call) const;
  std::vector<std::string> list(std::string folder) const;

  const std::size_t most_bytes_;
  std::size_t bytes_ = 0;
  std::map<std::string, Entry> entries_;
  std::set<std::pair<MemberId, std::string>> owned_;
  std::multimap<std::string, Promise<Value>> waiters_;
  std::optional<Error> closed_;
};

}  // namespace coterie::detail
