#pragma once

#include <coterie/kernel/registry.hpp>

#include <string_view>

/// The ops behind variables, mailboxes, the listing of resources and a client's collectives. Every task has them,
/// whatever its registry.
namespace coterie::detail::builtin {

inline constexpr std::string_view prefix = "coterie.";

// These take the attribute `name`, and those on resources `lifetime` too.
inline constexpr std::string_view create_variable = "coterie.CreateVariable";
inline constexpr std::string_view read_variable = "coterie.ReadVariable";
inline constexpr std::string_view assign_variable = "coterie.AssignVariable";
inline constexpr std::string_view add_to_variable = "coterie.AddToVariable";
/// Gives the names as bytes, each behind its length as eight more.
inline constexpr std::string_view list_resources = "coterie.ListResources";
inline constexpr std::string_view drop_resource = "coterie.DropResource";
inline constexpr std::string_view post = "coterie.Post";
inline constexpr std::string_view try_post = "coterie.TryPost";

/// Does nothing, so that its handle stands for its predecessors.
inline constexpr std::string_view join = "coterie.Join";

/// Two outputs, both in the host's memory on any device: the input's layout, which is its dtype, its shape and its
/// device, and the input itself.
inline constexpr std::string_view describe = "coterie.Describe";
/// Takes the members' layouts, and fails in the name of `collective` unless they agree and, with `numbers`, are not
/// boolean. It has no output.
inline constexpr std::string_view agree = "coterie.Agree";
/// Share `index` of `parts` of the input's rows or, with `flat`, of its elements. It copies nothing.
inline constexpr std::string_view share = "coterie.Share";
/// Its inputs combined by `reduce`, in their order.
inline constexpr std::string_view combine = "coterie.Combine";
/// Its inputs joined along the first axis, where a scalar counts as one row.
inline constexpr std::string_view join_rows = "coterie.JoinRows";
/// Takes a layout and then shares of elements, and gives the whole.
inline constexpr std::string_view assemble = "coterie.Assemble";

/// Adds them all. Variables add with `device_add`, on a thread, if it is given, and else with the standard `Add`.
void add_to(Registry& registry, const Op* device_add = nullptr);
/// The part of that from `describe` on.
void add_collective_ops(Registry& registry);

}  // namespace coterie::detail::builtin
