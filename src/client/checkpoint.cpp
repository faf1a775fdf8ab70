// Saving and restoring variables. The client only plans: their values go straight between the workers and the files.

#include <coterie/client/context.hpp>

#include <map>
#include <numeric>

#include <fmt/ranges.h>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "client/state.hpp"
#include "kernel/checkpoint_ops.hpp"
#include "tensor/model_files.hpp"

namespace coterie {
namespace detail::checkpoint {
namespace {

using Extents = std::vector<std::int64_t>;
using Listing = std::map<std::string, Saved>;

/// The variables that have each name, in the order of their devices.
std::map<std::string, std::vector<Variable>> by_name(const Context& context, const std::vector<Variable>& variables) {
  if (variables.empty()) refuse<Code::failed_precondition>("there are no variables to save or restore");
  std::map<std::string, std::vector<Variable>> groups;
  for (const Variable& variable : variables) {
    if (!variable || state_of(variable.device())->context != ClientAccess::state(context))
      refuse("a variable is empty, or belongs to another context");
    groups[variable.name()].push_back(variable);
  }
  const auto place = [](const Variable& variable) { return std::pair(variable.device().name(), variable.lifetime()); };
  for (auto& [name, group] : groups) {
    std::ranges::sort(group, {}, place);
    if (std::ranges::adjacent_find(group, {}, place) != group.end()) refuse("variable {} is given twice", quote(name));
  }
  return groups;
}

/// The variables to which a context has given an initial value, and apart from them those whose task it has removed.
struct Census {
  explicit Census(const Context& context) {
    std::vector<DeviceName> tasks = context.tasks();
    tasks.push_back(context.local().name().task_name());
    std::unique_lock lock(ClientAccess::state(context)->variables_mutex);
    const std::set<VariableKey> listed = ClientAccess::state(context)->variables;
    lock.unlock();
    for (const auto& [name, place, lifetime] : listed) {
      if (std::ranges::find(tasks, place.task_name()) != tasks.end()) {
        present.push_back(context.device(place).variable(name, lifetime));
      } else {
        gone.emplace_back(name, place, lifetime);
      }
    }
  }

  std::vector<Variable> present;
  std::vector<VariableKey> gone;
};

std::string part_name(const std::string& name, std::size_t index, std::size_t count) {
  return count == 1 ? name : fmt::format("{}[{}/{}]", name, index, count);
}

/// The device that reads and writes files for `variable`: its task's first CPU, or a worker's for one of the client.
Device clerk_of(const Context& context, const Variable& variable) {
  Device own = context.device(variable.device().name().with_device("CPU", 0));
  if (own != context.local()) return own;
  const std::vector<Device> workers = context.devices();
  const auto live = std::ranges::find_if(workers, &Device::alive);
  return live != workers.end() ? context.device(live->name().with_device("CPU", 0)) : own;
}

template <class... Args>
Handle run_file_op(const Device& device, std::string_view op, Args&&... args) {
  try {
    return device.run({op, CallSite()}, std::forward<Args>(args)...);
  } catch (const Error& error) {
    if (error.code() != Code::not_found) throw;
    throw Error(Code::permission_denied,
                "this task has no access to files: start it with --data-dir DIR, or call add_file_ops",
                device.name().task_name().str());
  }
}

/// What the checkpoint has of `name`: one tensor, or its parts in order.
std::vector<Saved> parts_of(const Listing& listing, const std::string& name, const std::string& path) {
  if (const auto whole = listing.find(name); whole != listing.end()) return {whole->second};
  for (std::size_t count = 2; count <= listing.size(); ++count) {
    std::vector<Saved> parts;
    while (parts.size() < count && listing.contains(part_name(name, parts.size(), count)))
      parts.push_back(listing.at(part_name(name, parts.size(), count)));
    if (parts.size() == count) return parts;
  }
  refuse<Code::not_found>("{}: the checkpoint has no variable {}", printable(path), quote(name));
}

/// Whether the parts `saved` and `wanted` each join along `axis` to one and the same shape.
bool join_alike(const std::vector<Extents>& saved, const std::vector<Extents>& wanted, std::size_t axis) {
  std::uint64_t difference = 0;
  for (const auto* parts : {&saved, &wanted}) {
    for (Extents part : *parts) {
      if (part.size() != saved[0].size()) return false;
      const auto length = static_cast<std::uint64_t>(std::exchange(part[axis], saved[0][axis]));
      difference += parts == &saved ? length : 0 - length;
      if (part != saved[0]) return false;
    }
  }
  return difference == 0;
}

std::vector<Recipe> cut_anew(const std::vector<Saved>& parts, const std::vector<Extents>& wanted, std::size_t axis) {
  std::vector<Recipe> recipes;
  std::size_t next = 0;
  std::int64_t taken = 0;
  for (const Extents& shape : wanted) {
    Recipe& recipe = recipes.emplace_back(Recipe{{}, static_cast<std::int64_t>(axis)});
    for (std::int64_t left = shape[axis]; left != 0 || recipe.pieces.empty();) {
      if (left != 0 && taken == parts.at(next).shape[axis]) {
        ++next;
        taken = 0;
      }
      const std::int64_t size = std::min(left, parts.at(next).shape[axis] - taken);
      recipe.pieces.push_back({parts[next].file, parts[next].name, taken, size});
      taken += size;
      left -= size;
    }
  }
  return recipes;
}

std::string listed(const std::vector<Extents>& shapes) {
  std::vector<std::string> texts;
  texts.reserve(shapes.size());
  for (const Extents& shape : shapes) texts.push_back(to_string(Shape(shape)));
  return fmt::format("{}", fmt::join(texts, " and "));
}

/// How each of the variables of `name`, whose shapes are `wanted`, is made from the saved `parts`.
std::vector<Recipe> recipes_for(const std::string& name, const std::vector<Saved>& parts,
                                const std::vector<Extents>& wanted) {
  std::vector<Extents> saved;
  std::vector<Recipe> one_to_one;
  Recipe copy;
  for (const Saved& part : parts) {
    saved.push_back(part.shape);
    one_to_one.push_back({{copy.pieces.emplace_back(Recipe::Piece{part.file, part.name})}, {}});
  }
  if (saved == wanted) return one_to_one;
  const auto is_first = [&](const Extents& shape) { return shape == saved[0]; };
  if (std::ranges::all_of(saved, is_first) && std::ranges::all_of(wanted, is_first)) {
    std::vector<Recipe> copies(wanted.size(), copy);
    return copies;
  }
  for (std::size_t axis = 0; axis < saved[0].size(); ++axis) {
    if (join_alike(saved, wanted, axis)) return cut_anew(parts, wanted, axis);
  }
  refuse("variable {} has shape {}, but was saved with shape {}", quote(name), listed(wanted), listed(saved));
}

Async<Listing> read_listing(Device clerk, std::string path) {
  const Handle encoded = run_file_op(clerk, list, attr("path", path));
  const Tensor fetched = co_await encoded.fetch();
  Listing listing;
  for (const Saved& saved : decode<std::vector<Saved>>(fetched)) listing.emplace(saved.name, saved);
  co_return listing;
}

Async<> wait_for_all(std::vector<Handle> handles) {
  std::optional<Error> first;  // all are awaited, so that `sync` has none of their errors left to report
  for (const Handle& handle : handles) {
    const Result<void> ended = co_await attempt(handle.ready());
    if (!ended && !first) first = ended.error();
    if (!ended && ended.error().code() == Code::cancelled) break;
  }
  if (first) throw Error(*first);
}

Async<> restore(Context context, std::string path, std::vector<Variable> variables) {
  const auto groups = by_name(context, variables);
  const Listing listing = co_await read_listing(clerk_of(context, variables[0]), path);
  std::vector<std::pair<Variable, Recipe>> plan;
  for (const auto& group : groups) {
    const std::vector<Saved> parts = parts_of(listing, group.first, path);
    std::vector<Extents> wanted;
    for (const Variable& variable : group.second) {
      const Description present = co_await describe(variable.read());
      for (const Saved& part : parts) {
        if (part.dtype == to_string(present.dtype)) continue;
        refuse("variable {} holds {}, but was saved as {}", quote(group.first), to_string(present.dtype),
               printable(part.dtype));
      }
      wanted.emplace_back(present.shape.begin(), present.shape.end());
    }
    std::vector<Recipe> recipes = recipes_for(group.first, parts, wanted);
    for (std::size_t i = 0; i < recipes.size(); ++i) plan.emplace_back(group.second[i], std::move(recipes[i]));
  }

  // Nothing is assigned until everything has been loaded.
  std::vector<Handle> handles;
  handles.reserve(plan.size());
  for (const auto& [variable, recipe] : plan)
    handles.push_back(run_file_op(clerk_of(context, variable), assemble, encode(recipe)).to(variable.device()));
  co_await wait_for_all(handles);
  for (std::size_t i = 0; i < plan.size(); ++i) handles[i] = plan[i].first.assign(handles[i]);
  co_await wait_for_all(std::move(handles));
}

/// Once the rest have been restored, the variables that went with their tasks are no longer missed.
Async<> restore_all(Context context, std::string path, Census census) {
  co_await restore(context, std::move(path), census.present);
  const std::lock_guard lock(ClientAccess::state(context)->variables_mutex);
  for (const VariableKey& key : census.gone) ClientAccess::state(context)->variables.erase(key);
}

struct Shard {
  Device clerk;
  std::vector<std::string> names{};
  std::vector<Handle> values{};
};

std::vector<Shard> read_into_shards(const Context& context, const std::vector<Variable>& variables) {
  constexpr std::size_t most_in_shard = 4096;
  std::vector<Shard> shards;
  for (const auto& [name, group] : by_name(context, variables)) {
    for (std::size_t i = 0; i < group.size(); ++i) {
      const Device clerk = clerk_of(context, group[i]);
      auto shard = std::ranges::find_if(
          shards, [&](const Shard& open) { return open.clerk == clerk && open.names.size() < most_in_shard; });
      if (shard == shards.end()) shard = shards.insert(shard, Shard{clerk});
      shard->names.push_back(part_name(name, i, group.size()));
      shard->values.push_back(group[i].read().to(clerk));
    }
  }
  return shards;
}

}  // namespace
}  // namespace detail::checkpoint

std::vector<Variable> Context::variables() const { return detail::checkpoint::Census(*this).present; }

Async<> Context::save(const std::string& path) const {
  const detail::checkpoint::Census census(*this);
  if (census.gone.empty()) return save(path, census.present);
  const auto& [name, place, lifetime] = census.gone.front();
  throw Error(Code::failed_precondition,
              fmt::format("variable {} went with its task, and the checkpoint would lack it: restore first, or list "
                          "the variables to save",
                          detail::quote(name)),
              place.task_name().str());
}

Async<> Context::save(const std::string& path, const std::vector<Variable>& variables) const {
  namespace checkpoint = detail::checkpoint;
  const std::vector<checkpoint::Shard> shards = checkpoint::read_into_shards(*this, variables);
  const std::array save{attr("path", path), attr("stamp", detail::stamp_now())};
  std::vector<Handle> written;
  std::vector<After> all_written;
  for (const checkpoint::Shard& shard : shards) {
    written.push_back(checkpoint::run_file_op(shard.clerk, checkpoint::save_shard, encode(shard.names), shard.values,
                                              save, attr("number", written.size())));
    all_written.push_back(after(written.back()));
  }
  // In order, so that a save which is issued while the last is under way does not overtake it.
  const Device committer = shards[0].clerk.ordered(std::string(checkpoint::commit) + path);
  written.push_back(
      checkpoint::run_file_op(committer, checkpoint::commit, save, attr("count", shards.size()), all_written));
  return checkpoint::wait_for_all(std::move(written));
}

Async<> Context::restore(const std::string& path) const {
  return detail::checkpoint::restore_all(*this, path, detail::checkpoint::Census(*this));
}

Async<> Context::restore(const std::string& path, const std::vector<Variable>& variables) const {
  return detail::checkpoint::restore(*this, path, variables);
}

}  // namespace coterie
