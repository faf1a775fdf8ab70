#pragma once

// What a command line asks for, and the commands that do it. An empty optional leaves the library's default in force.

#include <coterie/base/log.hpp>
#include <coterie/cluster/device_name.hpp>
#include <coterie/tensor/attribute.hpp>

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace coterie {
class Registry;
}

namespace coterie::detail {

struct WorkerCommand {
  std::optional<std::string> listen;
  std::optional<std::string> advertise;
  std::optional<int> cpu_devices;
  std::optional<std::size_t> threads;
  std::optional<std::size_t> max_memory;
  std::optional<std::string> data_dir;
  std::optional<std::string> secret_file;
  bool insecure = false;
  LogLevel log_level = LogLevel::info;
};

struct RunCommand {
  std::string cluster;
  DeviceName device;
  std::string op;
  std::vector<std::string> inputs;
  std::vector<Attribute> attributes;
  std::vector<std::string> outputs;
  std::optional<std::string> secret_file;
  std::optional<std::chrono::duration<double>> connect_timeout;
  LogLevel log_level = LogLevel::error;
};

/// Serves until SIGTERM or SIGINT.
void execute(const WorkerCommand& command, Registry ops);
void execute(const RunCommand& command);

/// The `coterie` program.
int command_main(int argc, char** argv);

}  // namespace coterie::detail
