#pragma once

#include <csignal>

#include "command/commands.hpp"

namespace coterie::detail {

/// Starts the ranks and watches them until they, and all that they started, have ended; returns the exit code.
///
/// `signal_socket` is a socket from the launcher, with a byte for each signal to pass on; when it closes, everything is
/// killed. The calling process must have one thread and block every signal. The ranks block those of `mask`.
int supervise_ranks(const LaunchCommand& command, int signal_socket, const sigset_t& mask);

/// As a shell gives it: the exit code in a status of `waitpid`, or 128 plus the signal.
int exit_code_of(int status) noexcept;

}  // namespace coterie::detail
