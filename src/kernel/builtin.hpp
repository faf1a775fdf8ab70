#pragma once

#include <coterie/kernel/registry.hpp>

#include <string_view>

/// The ops behind variables, mailboxes, handles and the listing of resources. Every task has them, whatever its
/// registry.
namespace coterie::detail::builtin {

inline constexpr std::string_view prefix = "coterie.";

// These take the attribute `name`, and those on resources `lifetime` too.
inline constexpr std::string_view create_variable = "coterie.CreateVariable";
inline constexpr std::string_view read_variable = "coterie.ReadVariable";
inline constexpr std::string_view assign_variable = "coterie.AssignVariable";
inline constexpr std::string_view add_to_variable = "coterie.AddToVariable";
inline constexpr std::string_view gather_from_variable = "coterie.GatherFromVariable";
inline constexpr std::string_view scatter_into_variable = "coterie.ScatterAddToVariable";
inline constexpr std::string_view assign_variable_slice = "coterie.AssignVariableSlice";
inline constexpr std::string_view cached_attention = "coterie.CachedAttention";
/// Gives the names as bytes, each preceded by its length in eight bytes.
inline constexpr std::string_view list_resources = "coterie.ListResources";
inline constexpr std::string_view drop_resource = "coterie.DropResource";
inline constexpr std::string_view post = "coterie.Post";
inline constexpr std::string_view try_post = "coterie.TryPost";

/// Does nothing, so that its handle stands for its predecessors.
inline constexpr std::string_view join = "coterie.Join";
/// Gives its input's dtype and then its extents, as `i64`.
inline constexpr std::string_view describe = "coterie.Describe";
/// Gives the attribute `value` as a scalar of its input's dtype.
inline constexpr std::string_view scalar_like = "coterie.ScalarLike";

/// Adds all these ops. Variables add with `device_add`, on a thread, if it is given, and else with the standard `Add`.
void add_to(Registry& registry, const Op* device_add = nullptr);

// For the files that define them.

void add_variable_ops(Registry& registry, const Op* device_add);
std::string name_of(const Call& call);
Lifetime lifetime_of(const Call& call);

template <class Kernel>
void define(Registry& registry, std::string_view name, Kernel kernel, Op::IsSmall is_small) {
  Op op = make_op(std::string(name), std::move(kernel));
  op.is_small = is_small;
  RegistryAccess::insert(registry, std::move(op));
}

}  // namespace coterie::detail::builtin
