#include "processes.hpp"

#include <fmt/format.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace bench {
namespace {

double status_bytes(pid_t process, std::string_view field) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return 1024 * std::stod(line.substr(field.size()));
  }
  throw std::runtime_error("a worker ended");
}

}  // namespace

double resident_bytes(pid_t process) { return status_bytes(process, "VmRSS:"); }

double peak_resident_bytes(pid_t process) { return status_bytes(process, "VmHWM:"); }

double open_descriptors(pid_t process) {
  const std::filesystem::directory_iterator entries(fmt::format("/proc/{}/fd", process));
  return static_cast<double>(std::distance(begin(entries), end(entries)));
}

std::vector<std::string> role_command(const Bench& bench, const std::string& role, const std::string& argument) {
  std::vector<std::string> command{bench.self,
                                   "--role",
                                   role,
                                   argument,
                                   "--coterie",
                                   bench.coterie,
                                   fmt::format("--transport={}", bench.via()),
                                   fmt::format("--batches={}", bench.method.batches),
                                   fmt::format("--batch-seconds={}", bench.method.least_batch_time.count())};
  for (const std::size_t bytes : bench.chosen_sizes) command.push_back(fmt::format("--bytes={}", bytes));
  if (bench.method.brief) command.emplace_back("--brief");
  return command;
}

std::vector<Samples> play(const Bench& bench, const std::string& role, const std::string& argument, int runs,
                          int warm_ups) {
  const std::vector<std::string> command = role_command(bench, role, argument);
  std::vector<Samples> figures;
  for (int run = -warm_ups; run < runs; ++run) {
    support::Process player(command);
    const std::optional<std::string> line = player.read_line(std::chrono::minutes(2));
    if (!line || player.wait() != 0) throw std::runtime_error(fmt::format("the process that played {} failed", role));
    if (run < 0) continue;

    std::istringstream words(*line);
    const Samples printed(std::istream_iterator<double>(words), {});
    figures.resize(printed.size());
    for (std::size_t i = 0; i < printed.size(); ++i) figures[i].push_back(printed[i]);
  }
  return figures;
}

// A worker can share the port of a socket that is bound for reuse and does not listen.
ReservedAddress::ReservedAddress() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int on = 1;
  if (socket_ < 0 || setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(socket_, generic, size) != 0 || getsockname(socket_, generic, &size) != 0) {
    const int code = errno;
    if (socket_ >= 0) close(socket_);
    throw std::system_error(code, std::generic_category(), "cannot reserve a port");
  }
  address_ = fmt::format("127.0.0.1:{}", ntohs(address.sin_port));
}

ReservedAddress::~ReservedAddress() { close(socket_); }

support::Process ReservedAddress::start_worker(const std::string& program) const {
  support::Process worker({program, "worker", "--listen", address_, "--log-level", "error"});
  if (worker.read_line() != "listening on " + address_) throw std::runtime_error(program + " worker did not start");
  return worker;
}

}  // namespace bench
