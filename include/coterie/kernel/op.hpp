#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/kernel/call.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace coterie::detail {

struct CoroutineKernel;

/// A registered op, with its kernel's signature erased.
struct Op {
  /// The kernel owns `inputs`: one whose buffer is unique is held by nobody else, and may become an output.
  using Kernel = std::function<void(Call& call, std::span<Tensor> inputs, std::span<Tensor> outputs)>;
  /// Whether this run takes only microseconds, and so is better done on the I/O strand than handed to a thread.
  using IsSmall = bool (*)(const Call& call, std::span<const Tensor> inputs);

  static constexpr std::uint32_t any_number = 0xffff;
  static bool always(const Call& /*call*/, std::span<const Tensor> /*inputs*/) noexcept { return true; }

  std::string name;
  std::uint32_t min_inputs = 0;
  std::uint32_t max_inputs = 0;
  std::uint32_t outputs = 1;
  Kernel kernel{};
  IsSmall is_small = nullptr;
  /// The names of the op's attributes. If they are given, any other attribute is refused, so that a misspelt one cannot
  /// be silently ignored.
  std::optional<std::vector<std::string>> attributes{};
  /// Set in place of `kernel` if the kernel is a coroutine.
  std::shared_ptr<const CoroutineKernel> coroutine{};
  /// Whether the kernel is no coroutine, has `is_small`, and does nothing but compute its outputs.
  bool pure = false;
  /// The number of the user's device that has this op; zero if the CPU devices do.
  std::uint16_t device = 0;
  /// Set for a procedure. Its first input is its encoded arguments, the rest are their handles, and its output is its
  /// encoded result.
  std::optional<std::string> signature{};
  /// For a procedure whose coroutine queues its work elsewhere, and so calls `CallState::try_start` itself.
  bool starts_itself = false;
};

/// Runs the kernel on this thread, after checking the attributes' names and before checking that it set every output.
void invoke(const Op& op, const DeviceContext& device_context, Invocation invocation);
/// Throws `invalid_argument` for an attribute that the op has not declared.
void check_attributes(const Op& op, std::span<const Attribute> attributes);
/// Throws `internal` if a kernel left one of `outputs` unset.
void check_outputs(std::span<const Tensor> outputs);

}  // namespace coterie::detail
