#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "support/process.hpp"
#include "workloads.hpp"

namespace bench {

inline constexpr double mebibyte = 1 << 20;

double resident_bytes(pid_t process);
/// The most that has ever been resident.
double peak_resident_bytes(pid_t process);
double open_descriptors(pid_t process);

/// The command that has a fresh process play `role`, with the settings of this one.
std::vector<std::string> role_command(const Bench& bench, const std::string& role, const std::string& argument);

/// Has `runs` fresh processes play `role` in turn, after `warm_ups` that do not count. Each prints a line of figures,
/// and the result holds the samples of each figure.
std::vector<Samples> play(const Bench& bench, const std::string& role, const std::string& argument, int runs,
                          int warm_ups = 0);

/// A loopback address that refuses connections while no worker serves it, and that no other program is given.
class ReservedAddress {
 public:
  ReservedAddress();
  ReservedAddress(const ReservedAddress&) = delete;
  ReservedAddress& operator=(const ReservedAddress&) = delete;
  ~ReservedAddress();

  const std::string& str() const noexcept { return address_; }
  /// Starts `program worker` here, and returns once it serves.
  support::Process start_worker(const std::string& program) const;

 private:
  int socket_;
  std::string address_;
};

}  // namespace bench
