#include "cluster/variables.hpp"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "base/file.hpp"
#include "base/quantity.hpp"
#include "base/refuse.hpp"
#include "base/text.hpp"

namespace coterie::detail {
namespace {

std::string checked_secret(std::string secret) {
  while (secret.ends_with('\n') || secret.ends_with('\r')) secret.pop_back();
  if (secret.empty()) refuse("the secret is empty");
  return secret;
}

std::string secret_in_file(const std::string& path) {
  constexpr std::size_t longest_secret = std::size_t{64} << 10U;
  try {
    return checked_secret(read_small_file(path, longest_secret));
  } catch (const Error& error) {
    throw in_file(path, error);
  }
}

std::vector<Variables> variables_of_ancestors() {
  std::vector<Variables> ancestors;
  for (pid_t process = getppid(); process > 0;) {
    const std::string folder = "/proc/" + std::to_string(process);
    std::ifstream environment(folder + "/environ");
    if (!environment) break;
    std::map<std::string, std::string> values;
    for (std::string entry; std::getline(environment, entry, '\0');)
      values.emplace(entry.substr(0, entry.find('=')), entry.substr(entry.find('=') + 1));
    ancestors.emplace_back([values = std::move(values)](const std::string& name) -> std::optional<std::string> {
      if (const auto found = values.find(name); found != values.end()) return found->second;
      return {};
    });
    std::ifstream status(folder + "/status");
    process = 0;
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("PPid:")) process = parse_digits<pid_t>(trim(line.substr(5))).value_or(0);
    }
  }
  return ancestors;
}

}  // namespace

Variables Variables::of_process() {
  return Variables(
      [](const std::string& name) -> std::optional<std::string> {
        if (const char* value = std::getenv(name.c_str())) return value;
        return {};
      },
      variables_of_ancestors);
}

bool Variables::has(const std::string& name) const { return !trim(lookup_(name).value_or("")).empty(); }

std::string Variables::text(const std::string& name) const {
  if (!has(name)) throw Error(Code::failed_precondition, name + " is not set");
  return std::string(trim(*lookup_(name)));
}

std::int64_t Variables::number(const std::string& name, std::int64_t least, std::int64_t most) const {
  const std::string digits = text(name);
  if (const auto value = parse_digits<std::int64_t>(digits); value && *value >= least && *value <= most) return *value;
  refuse("{}: {} is no whole number from {} to {}", name, quote(digits), least, most);
}

std::string Variables::secret(const std::optional<std::string>& file) const {
  if (file) return secret_in_file(*file);
  const std::optional<std::string> path = lookup_("COTERIE_SECRET_FILE");
  const std::optional<std::string> value = lookup_("COTERIE_SECRET");
  try {
    if (path && path->empty()) refuse("the path is empty");
    if (path) return secret_in_file(*path);
    return value ? checked_secret(*value) : std::string();
  } catch (const Error& error) {
    throw in_file(path ? "COTERIE_SECRET_FILE" : "COTERIE_SECRET", error);
  }
}

TlsOptions Variables::tls(TlsOptions given) const {
  const auto complete = [&](std::string& field, const std::string& name) {
    if (!field.empty() || !lookup_(name)) return;
    if (!has(name)) throw Error(Code::invalid_argument, name + ": it is set, but empty");
    field = text(name);
  };
  complete(given.certificate, "COTERIE_TLS_CERTIFICATE");
  complete(given.key, "COTERIE_TLS_KEY");
  complete(given.authority, "COTERIE_TLS_AUTHORITY");
  complete(given.peer_name, "COTERIE_TLS_PEER_NAME");
  return given;
}

bool Variables::insecure() const {
  return has("COTERIE_INSECURE") && parse("COTERIE_INSECURE", [](const std::string& value) {
           const std::string word = lower_case(value);
           if (word == "1" || word == "true") return true;
           if (word == "0" || word == "false") return false;
           throw Error(Code::invalid_argument, quote(value) + " is none of 1, true, 0 and false");
         });
}

bool Variables::guarded() const {
  return has("COTERIE_SECRET") || has("COTERIE_SECRET_FILE") || has("COTERIE_TLS_CERTIFICATE") || insecure();
}

std::optional<Duration> Variables::connect_timeout() const {
  if (!has("COTERIE_CONNECT_TIMEOUT")) return {};
  return parse("COTERIE_CONNECT_TIMEOUT", parse_duration);
}

Transport Variables::transport() const {
  return has("COTERIE_TRANSPORT") ? parse("COTERIE_TRANSPORT", parse_transport) : Transport::automatic;
}

}  // namespace coterie::detail
