#include "store/key_table.hpp"

#include <charconv>

#include "base/on_exit.hpp"
#include "base/refuse.hpp"
#include "base/text.hpp"

namespace coterie::detail {
namespace {

using Action = StoreCall::Action;

std::size_t cost_of(const std::string& key, const std::string& value) { return 128 + key.size() + value.size(); }

}  // namespace

void KeyTable::check(const StoreCall& call) {
  if (call.key.empty() && call.action != Action::list) refuse("a key of the store, or a barrier's name, is empty");
  if (call.key.size() > longest_key)
    refuse("key {} has {} bytes, and the limit is {}", quote(call.key), call.key.size(), longest_key);
  const std::size_t longest = std::max(call.value.size(), call.expected ? call.expected->size() : 0);
  if (longest > longest_value)
    refuse("the value for key {} has {} bytes, and the limit is {}", quote(call.key), longest, longest_value);
}

StoreCall::Reply KeyTable::apply(MemberId from, StoreCall call) {
  if (call.action == Action::erase) return {.found = erase(call.key)};
  if (call.action == Action::list) return {.names = list(std::move(call.key))};
  if (call.action == Action::add) {
    const std::int64_t sum = sum_for(call);
    set(from, call, std::to_string(sum));
    return {.number = sum};
  }
  if (call.action == Action::compare_set) {
    const Value present = find(call.key);
    if (present ? call.expected != *present : call.expected.has_value()) return {};
  } else if (call.action != Action::set) {
    refuse<Code::unimplemented>("this release's store has no action {}", static_cast<int>(call.action));
  }
  std::string value = std::move(call.value);
  set(from, call, std::move(value));
  return {.found = true};
}

KeyTable::Value KeyTable::find(const std::string& key) const {
  const auto found = entries_.find(key);
  return found != entries_.end() ? found->second.value : nullptr;
}

Async<KeyTable::Value> KeyTable::await(std::string key) {
  if (closed_) throw Error(*closed_);
  if (Value value = find(key)) co_return value;
  const Future<Value> next;
  const auto place = waiters_.emplace(std::move(key), next.promise());
  const OnExit withdraw([&] { waiters_.erase(place); });
  co_return co_await next.get();
}

void KeyTable::set(MemberId from, const StoreCall& call, std::string value) {
  const Value present = find(call.key);
  const std::size_t others = bytes_ - (present ? cost_of(call.key, *present) : 0);
  if (others + cost_of(call.key, value) > most_bytes_) {
    refuse<Code::resource_exhausted>("key {} does not fit: the store holds {} bytes, and the limit store_bytes is {}",
                                     quote(call.key), bytes_, most_bytes_);
  }
  erase(call.key);
  bytes_ += cost_of(call.key, value);
  Entry& entry = entries_[call.key];
  entry.value = std::make_shared<const std::string>(std::move(value));
  if (call.ephemeral) owned_.emplace(entry.owner.emplace(from), call.key);
  for (auto [waiter, end] = waiters_.equal_range(call.key); waiter != end; ++waiter) waiter->second.set(entry.value);
}

bool KeyTable::erase(const std::string& key) {
  const auto node = entries_.extract(key);
  if (!node) return false;
  bytes_ -= cost_of(key, *node.mapped().value);
  if (const std::optional<MemberId> owner = node.mapped().owner) owned_.erase({*owner, key});
  return true;
}

std::int64_t KeyTable::sum_for(const StoreCall& call) const {
  std::int64_t count = 0;
  if (const Value text = find(call.key)) {
    const char* const end = text->data() + text->size();
    if (const auto read = std::from_chars(text->data(), end, count); read.ec != std::errc() || read.ptr != end)
      refuse("key {} holds {}, which is no counter", quote(call.key), quote(*text));
  }
  std::int64_t sum = 0;
  if (!__builtin_add_overflow(count, call.number, &sum)) return sum;
  refuse<Code::out_of_range>("key {} holds {}, and {} more would overflow it", quote(call.key), count, call.number);
}

std::vector<std::string> KeyTable::list(std::string folder) const {
  constexpr std::size_t most_listed_bytes = 16U << 20U;
  constexpr std::size_t bytes_on_wire = 16;
  if (!folder.empty() && !folder.ends_with('/')) folder += '/';
  std::vector<std::string> keys;
  std::size_t bytes = 0;
  for (auto entry = entries_.lower_bound(folder); entry != entries_.end() && entry->first.starts_with(folder);
       ++entry) {
    bytes += keys.emplace_back(entry->first).size() + bytes_on_wire;
    if (bytes > most_listed_bytes)
      refuse<Code::resource_exhausted>("the keys under {} take more than 16 MiB: list a part of them", quote(folder));
  }
  return keys;
}

void KeyTable::on_gone(MemberId member) {
  for (auto next = owned_.lower_bound({member, {}}); next != owned_.end() && next->first == member;) {
    const std::string key = (next++)->second;
    erase(key);
  }
}

void KeyTable::close(const Error& reason) {
  closed_ = reason;
  for (const auto& [key, waiter] : waiters_) waiter.fail(reason);
  entries_.clear();
  owned_.clear();
  bytes_ = 0;
}

}  // namespace coterie::detail
