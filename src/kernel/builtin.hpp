#pragma once

#include <coterie/kernel/registry.hpp>

#include <string_view>

/// The ops behind variables, mailboxes and the listing of resources. Every task has them, whatever its registry.
namespace coterie::detail::builtin {

inline constexpr std::string_view prefix = "coterie.";

// These take the attribute `name`, and those on resources `lifetime` too.
inline constexpr std::string_view create_variable = "coterie.CreateVariable";
inline constexpr std::string_view read_variable = "coterie.ReadVariable";
inline constexpr std::string_view assign_variable = "coterie.AssignVariable";
inline constexpr std::string_view add_to_variable = "coterie.AddToVariable";
/// Gives the names as bytes, each preceded by its length in eight bytes.
inline constexpr std::string_view list_resources = "coterie.ListResources";
inline constexpr std::string_view drop_resource = "coterie.DropResource";
inline constexpr std::string_view post = "coterie.Post";
inline constexpr std::string_view try_post = "coterie.TryPost";

/// Does nothing, so that its handle stands for its predecessors.
inline constexpr std::string_view join = "coterie.Join";

/// Adds all these ops. Variables add with `device_add`, on a thread, if it is given, and else with the standard `Add`.
void add_to(Registry& registry, const Op* device_add = nullptr);

}  // namespace coterie::detail::builtin
