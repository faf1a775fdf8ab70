#pragma once

#include <coterie/base/compiler.hpp>

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>

namespace coterie {

/// What went wrong, sorted by what the caller can do about it. The numbers travel on the wire: only append.
enum class Code : std::uint8_t {
  cancelled,
  invalid_argument,
  deadline_exceeded,
  not_found,
  already_exists,
  permission_denied,
  resource_exhausted,
  failed_precondition,
  aborted,
  out_of_range,
  unimplemented,
  internal,
  unavailable,
  data_loss,
  unauthenticated,
  unknown,
};

/// The enumerator's own spelling, such as `not_found`.
std::string_view to_string(Code code) noexcept;

/// All that Coterie throws. Immutable, and cheap to copy between threads.
class Error : public std::exception {
 public:
  Error(Code code, std::string message, std::string task = {}, std::string op = {});
  // Declaring the copies makes a move copy too, so an error is never left without its text.
  Error(const Error&) noexcept = default;
  Error& operator=(const Error&) noexcept = default;
  ~Error() override = default;

  Code code() const noexcept { return text_->code; }
  /// The first cause alone, without the task and the op.
  const std::string& message() const noexcept { return text_->message; }
  /// The task that failed or was lost, such as `/job:worker/replica:0/task:1`; empty if none is to blame.
  const std::string& task() const noexcept { return text_->task; }
  /// The op that failed first; empty if the cause was no op.
  const std::string& op() const noexcept { return text_->op; }
  /// `OP on TASK: MESSAGE`, without the parts that are empty.
  const char* what() const noexcept override { return text_->what.c_str(); }

 private:
  struct Text {
    Code code;
    std::string message, task, op, what;
  };
  std::shared_ptr<const Text> text_;
};

namespace detail {

/// Any exception as an `Error`: Asio's cancellation becomes `cancelled`, `std::bad_alloc` `resource_exhausted`.
Error to_error(const std::exception_ptr& thrown);

/// `error`, with `task` and `op` filled in where it names none.
Error blame(const Error& error, std::string_view task, std::string_view op = {});

/// The cancellation of a wait that can say what it was waiting for. `within` passes that on.
Error cancelled_while(const std::string& state, std::string task, std::string op);

}  // namespace detail
}  // namespace coterie
