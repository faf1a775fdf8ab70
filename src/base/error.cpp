#include <coterie/base/error.hpp>

#include <array>
#include <new>
#include <stdexcept>
#include <utility>

#include <asio/error.hpp>
#include <asio/system_error.hpp>

namespace coterie {

std::string_view to_string(Code code) noexcept {
  constexpr std::array<std::string_view, 16> names{
      "cancelled",      "invalid_argument",  "deadline_exceeded",  "not_found",
      "already_exists", "permission_denied", "resource_exhausted", "failed_precondition",
      "aborted",        "out_of_range",      "unimplemented",      "internal",
      "unavailable",    "data_loss",         "unauthenticated",    "unknown"};
  const auto index = static_cast<std::size_t>(code);
  return index < names.size() ? names[index] : names.back();
}

Error::Error(Code code, std::string message, std::string task, std::string op)
    : Error(Text{code, std::move(message), std::move(task), std::move(op)}) {}

Error::Error(Text text) {
  text.what = text.op;
  if (!text.task.empty()) text.what += (text.op.empty() ? "" : " on ") + text.task;
  if (!text.what.empty()) text.what += ": ";
  text.what += text.message;
  if (!text.where.empty()) text.what += " (issued " + text.where + ")";
  text_ = std::make_shared<const Text>(std::move(text));
}

namespace detail {

Error ErrorAccess::with_site(const Error& error, std::uint32_t site) {
  if (site == 0 || error.text_->site != 0) return error;
  Error::Text text = *error.text_;
  text.site = site;
  return Error(std::move(text));
}

Error ErrorAccess::with_where(const Error& error, std::string where) {
  Error::Text text = *error.text_;
  text.where = std::move(where);
  text.site = 0;  // it would mean another line to another context
  return Error(std::move(text));
}

Error ErrorAccess::with_names(const Error& error, std::string_view task, std::string_view op) {
  Error::Text text = *error.text_;
  if (text.task.empty()) text.task = task;
  if (text.op.empty()) text.op = op;
  return Error(std::move(text));
}

Error to_error(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return error;
  } catch (const asio::system_error& error) {
    if (error.code() == asio::error::operation_aborted) return {Code::cancelled, "the wait was cancelled"};
    return {Code::unknown, error.what()};
  } catch (const std::bad_alloc&) {
    return {Code::resource_exhausted, "out of memory"};
  } catch (const std::invalid_argument& error) {
    return {Code::invalid_argument, error.what()};
  } catch (const std::out_of_range& error) {
    return {Code::out_of_range, error.what()};
  } catch (const std::exception& error) {
    return {Code::unknown, error.what()};
  } catch (...) {
    return {Code::unknown, "something that is no std::exception was thrown"};
  }
}

Error blame(const Error& error, std::string_view task, std::string_view op) {
  return ErrorAccess::with_names(error, task, op);
}

}  // namespace detail
}  // namespace coterie
