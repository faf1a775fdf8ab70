#include "transport/credential_files.hpp"

#include <sys/stat.h>

#include <optional>
#include <utility>

#include <fmt/format.h>

namespace coterie::detail {

CredentialFiles::CredentialFiles(TlsOptions options, LogSink log)
    : options_(std::move(options)),
      log_(std::move(log)),
      good_stamp_(stamp()),
      credentials_(std::make_shared<const Credentials>(options_)) {}

std::string CredentialFiles::stamp() const {
  std::string stamps;
  for (const std::string* path : {&options_.certificate, &options_.key, &options_.authority}) {
    // A pipe, such as a shell's `<(...)`, can be read only once.
    struct stat file{};
    if (::stat(path->c_str(), &file) == 0 && S_ISREG(file.st_mode))
      stamps += fmt::format("{} {} {}.{};", file.st_ino, file.st_size, file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
    if (S_ISFIFO(file.st_mode)) return {};
  }
  return stamps;
}

std::shared_ptr<const Credentials> CredentialFiles::current() {
  std::unique_lock lock(mutex_);
  const std::string now = stamp();
  if (now == good_stamp_ || now.empty()) return credentials_;
  std::optional<Error> refusal;
  try {
    auto fresh = std::make_shared<const Credentials>(options_);
    fresh->check_dates();
    credentials_ = std::move(fresh);
    good_stamp_ = now;
  } catch (const Error& error) {
    if (std::exchange(bad_stamp_, now) == now) return credentials_;
    refusal = error;
  }
  const std::shared_ptr<const Credentials> credentials = credentials_;
  lock.unlock();
  log(log_, refusal ? LogLevel::warning : LogLevel::info,
      refusal ? "the TLS files have changed, but the earlier ones stay in use: " + refusal->message()
              : "the TLS files have changed, and new links use them");
  return credentials;
}

}  // namespace coterie::detail
