#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/compiler.hpp>

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>

namespace coterie {

/// What went wrong, sorted by what the caller can do about it. The numbers travel on the wire: only append.
enum class Code : std::uint8_t {
  cancelled,            ///< The wait, or its step, was cancelled.
  invalid_argument,     ///< A bad name, option, shape, dtype or attribute.
  deadline_exceeded,    ///< A time limit ran out.
  not_found,            ///< An unknown op, task, device, resource or file.
  already_exists,       ///< A port, a name or a task is taken.
  permission_denied,    ///< An unguarded address, or a file that is out of bounds.
  resource_exhausted,   ///< A limit, or memory, ran out.
  failed_precondition,  ///< An object is empty, or in no state for the call.
  aborted,              ///< The context, step or server that it belonged to has ended.
  out_of_range,         ///< An index is outside its range.
  unimplemented,        ///< A dtype that a file format or the library lacks.
  internal,             ///< A fault in a kernel, or in Coterie.
  unavailable,          ///< A task is missing or lost, or a link broke.
  data_loss,            ///< A file is truncated or malformed.
  unauthenticated,      ///< The shared secrets differ, or a certificate was refused.
  unknown,              ///< An exception of any other type; the text is its own.
};

/// The enumerator's own spelling, such as `not_found`.
std::string_view to_string(Code code) noexcept;

namespace detail {
struct ErrorAccess;
}

/// The only exception type that Coterie throws. Immutable, and cheap to copy between threads.
class Error : public std::exception {
 public:
  /// A kernel that throws an `Error` may leave `task` and `op` empty; the library fills them in.
  Error(Code code, std::string message, std::string task = {}, std::string op = {});
  // Declaring the copies makes a move copy too, so an error is never left without its text.
  Error(const Error&) noexcept = default;
  Error& operator=(const Error&) noexcept = default;
  ~Error() override = default;

  /// The kind of failure.
  Code code() const noexcept { return text_->code; }
  /// The first cause alone, without the task and the op.
  const std::string& message() const noexcept { return text_->message; }
  /// The task that failed or was lost, such as `/job:worker/replica:0/task:1`; empty if none is to blame.
  const std::string& task() const noexcept { return text_->task; }
  /// The op that failed first; empty if the cause was no op.
  const std::string& op() const noexcept { return text_->op; }
  /// Where the program issued that op, such as `at model.cpp:12 in function 'step'`; empty if that is not known.
  const std::string& where() const noexcept { return text_->where; }
  /// `OP on TASK: MESSAGE (issued WHERE)`, without the parts that are empty.
  const char* what() const noexcept override { return text_->what.c_str(); }

 private:
  friend struct detail::ErrorAccess;

  struct Text {
    Code code;
    std::string message, task, op, where{}, what{};
    std::uint32_t site = 0;
  };

  explicit Error(Text text);

  std::shared_ptr<const Text> text_;
};

namespace detail {

/// A task knows where an op was issued only by a number, which the client that issued it turns into `Error::where`.
struct ErrorAccess {
  static std::uint32_t site(const Error& error) noexcept { return error.text_->site; }
  /// Keeps the number that `error` has, if any.
  static Error with_site(const Error& error, std::uint32_t site);
  static Error with_where(const Error& error, std::string where);
  static Error with_names(const Error& error, std::string_view task, std::string_view op);
};

/// Converts any exception to an `Error`: Asio's cancellation becomes `cancelled`, `std::bad_alloc`
/// `resource_exhausted`.
Error to_error(const std::exception_ptr& thrown);

/// Returns `error`, with `task` and `op` filled in where it names none.
Error blame(const Error& error, std::string_view task, std::string_view op = {});

/// Makes a `cancelled` error whose `state` says what the wait was waiting for. `within` copies `state` into its
/// `deadline_exceeded` error.
Error cancelled_while(const std::string& state, std::string task, std::string op);

}  // namespace detail
}  // namespace coterie
