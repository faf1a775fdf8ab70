#include <coterie/rendezvous/resources.hpp>

#include <utility>

#include "base/checked_mutex.hpp"

namespace coterie {

std::string_view to_string(Lifetime lifetime) noexcept {
  if (lifetime == Lifetime::step) return "step";
  return lifetime == Lifetime::context ? "context" : "server";
}

namespace detail {

Resources::Object Resources::find(const Key& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = objects_.find(key);
  return found != objects_.end() ? found->second : nullptr;
}

Resources::Object Resources::find_or_make(const Key& key, const std::function<Object()>& make) {
  std::shared_ptr<std::mutex> maker_mutex;
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = objects_.find(key); found != objects_.end()) return found->second;
    std::erase_if(makers_, [](const auto& maker) { return maker.second.expired(); });
    maker_mutex = makers_[key].lock();
    if (!maker_mutex) makers_[key] = maker_mutex = std::make_shared<std::mutex>();
  }
  const std::lock_guard making(*maker_mutex);
  if (Object made_meanwhile = find(key)) return made_meanwhile;
  const Object made = make();
  const std::lock_guard lock(mutex_);
  return objects_.try_emplace(key, made).first->second;
}

void Resources::set(const Key& key, Object object) {
  const std::lock_guard lock(mutex_);
  objects_[key].swap(object);
}

bool Resources::drop(std::uint16_t device, const std::string& name) {
  before_user_code("a resource's destructor");
  std::vector<Object> dropped;
  const std::lock_guard lock(mutex_);
  const auto is_named = [&](const auto& entry) {
    return std::get<0>(entry.first) == device && std::get<1>(entry.first) == name;
  };
  // The objects of one name, one for each type, lie together on either side of any other type's place.
  auto next = objects_.lower_bound({device, name, typeid(void)});
  while (next != objects_.begin() && is_named(*std::prev(next))) --next;
  for (; next != objects_.end() && is_named(*next); next = objects_.erase(next))
    dropped.push_back(std::move(next->second));
  return !dropped.empty();
}

void Resources::clear() {
  before_user_code("a resource's destructor");
  std::map<Key, Object> dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(objects_);
}

std::vector<std::string> Resources::names(std::uint16_t device) const {
  std::vector<std::string> names;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, object] : objects_) {
    const std::string& name = std::get<1>(key);
    if (std::get<0>(key) == device && (names.empty() || names.back() != name)) names.push_back(name);
  }
  return names;
}

std::size_t Resources::size() const {
  const std::lock_guard lock(mutex_);
  return objects_.size();
}

}  // namespace detail
}  // namespace coterie
