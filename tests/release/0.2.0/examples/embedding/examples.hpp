#pragma once

// The examples behind docs/embedding.md. Each throws if a result is not what it states.

#include <coterie/coterie.hpp>

#include <cstddef>
#include <filesystem>
#include <iterator>

#include "support/check.hpp"

namespace co = coterie;

void host_scheduler();
void frame_loop();
void asio_server();
void own_device();
void interop();

inline std::ptrdiff_t threads_in_process() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

inline co::ClusterSpec cluster_of(const co::Server& server) {
  return co::ClusterSpec::parse("worker=" + server.address());
}
