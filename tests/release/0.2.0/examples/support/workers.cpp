#include "workers.hpp"

#include <stdexcept>
#include <string_view>

namespace support {

Workers::Workers(const std::string& program, int count, const std::vector<std::string>& options) {
  std::vector<std::string> command{program, "worker", "--listen", "127.0.0.1:0", "--log-level", "warning"};
  command.insert(command.end(), options.begin(), options.end());
  for (int task = 0; task < count; ++task) processes_.emplace_back(command);

  constexpr std::string_view greeting = "listening on ";
  for (int task = 0; task < count; ++task) {
    const std::string line = processes_[task].read_line().value_or("");
    if (!line.starts_with(greeting)) throw std::runtime_error(program + " worker did not start");
    cluster_.set("worker", task, line.substr(greeting.size()));
  }
}

}  // namespace support
