#pragma once

#include <csignal>

#include "command/commands.hpp"

namespace coterie::detail {

/// Starts the ranks and watches them until they, and all that they started, have ended; returns the exit code.
///
/// The launcher writes a byte to `signal_socket` for each signal to forward; when the socket closes, everything is
/// killed. The calling process must have one thread and block every signal. The ranks block the signals in `mask`.
int supervise_ranks(const LaunchCommand& command, int signal_socket, const sigset_t& mask);

/// The exit code for a `status` of `waitpid`, as a shell reports it: the process's own code, or 128 plus the signal.
int exit_code_of(int status) noexcept;

}  // namespace coterie::detail
