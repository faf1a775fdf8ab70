#pragma once

#include <string>
#include <vector>

#include "client/state.hpp"

namespace coterie::detail {

/// Brings the operands of one op, or one call, to where they are needed. It works under the outbox's lock.
class Placer {
 public:
  /// `log` gets a line for each silent copy, if the context logs them.
  Placer(const ContextState& context, Outbox::Writer& writer, std::vector<std::string>& log)
      : context_(context), writer_(writer), log_(log) {}

  /// The input's id on that device, after a silent copy if it needs one.
  Id input(HandleState& handle, const std::shared_ptr<Member>& member, std::uint16_t device) {
    return handle.member == member && handle.device->index == device ? handle.id : mirror(handle, member, device);
  }
  /// The id on `member` of a result that ends when `handle` does, and fails if that fails.
  Id predecessor(const HandleState& handle, const std::shared_ptr<Member>& member, std::uint16_t device);
  /// The id on `member` of a result that holds the failure of `departed`.
  Id failure(const std::shared_ptr<Member>& departed, const std::shared_ptr<Member>& member, std::uint16_t device);
  Id tensor(const Tensor& tensor, const std::shared_ptr<Member>& member, std::uint16_t device);
  /// Releases the results that were made for this op alone. Call it after writing the instructions that use them.
  void release_temporaries();

 private:
  Id mirror(HandleState& handle, const std::shared_ptr<Member>& member, std::uint16_t device);
  Id temporary(const std::shared_ptr<Member>& member, Id id);

  const ContextState& context_;
  Outbox::Writer& writer_;
  std::vector<std::string>& log_;
  std::vector<std::pair<std::shared_ptr<Member>, Id>> temporaries_;
};

/// The error message under `Placement::strict` for an input on another device.
std::string misplaced(std::string_view input, const DeviceName& home, const DeviceName& needed);

}  // namespace coterie::detail
