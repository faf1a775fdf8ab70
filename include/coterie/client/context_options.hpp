#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/clock.hpp>
#include <coterie/base/job.hpp>
#include <coterie/base/log.hpp>
#include <coterie/cluster/limits.hpp>
#include <coterie/cluster/tls.hpp>
#include <coterie/cluster/transport.hpp>
#include <coterie/kernel/registry.hpp>

#include <cstdint>
#include <string>

namespace coterie {

/// What becomes of an input that lives on another device than its op.
enum class Placement : std::uint8_t {
  silent,  ///< It is copied there, once however often it is used.
  strict,  ///< The call throws `invalid_argument`; move inputs with `Handle::to`.
};

/// When a context's ops start.
enum class Mode : std::uint8_t {
  async,  ///< Ops run as soon as their inputs exist.
  sync,   ///< For debugging: each op starts only when the one issued before it has ended, on whichever task.
};

/// For `Context::connect`. They are fixed for the life of the context.
struct ContextOptions {
  /// A worker frees everything of a context that it has not heard from for this long. Zero means never.
  Duration keep_alive = std::chrono::seconds(60);
  /// A task that is silent for this long is lost. Zero means never.
  Duration peer_timeout = std::chrono::seconds(10);
  /// How long `connect` and `update` wait for tasks to come up.
  Duration connect_timeout = std::chrono::seconds(30);
  /// Tasks that are still missing then count as lost, instead of failing the call.
  bool allow_missing = false;
  /// What becomes of an input on another device than its op.
  Placement placement = Placement::silent;
  /// Whether ops may overlap.
  Mode mode = Mode::async;
  /// For the client's own device. Workers say what they can run.
  Registry ops = Registry::standard();
  /// The workers' shared secret, if they have one.
  std::string secret{};
  /// Runs the kernels of the client's own device on the host's threads, in place of the built-in pool.
  Compute compute{};
  /// The bounds on queues, for the client and every task.
  Limits limits{};
  /// Logs where each op runs, and each silent copy.
  bool log_placement = false;
  /// Where the client's lines go; nowhere if it is empty.
  LogSink log{};
  /// For the client's links, and those between the context's workers.
  Transport transport = Transport::automatic;
  /// The client's certificate, if the workers use TLS.
  TlsOptions tls{};
};

}  // namespace coterie
